"""Runs a command, and ends it with all that it started once standard input closes or the command itself ends.

This runs as a program of its own, in a new session. Its input closes however woq ends, even by SIGKILL. As the leader
of its process group it keeps that group's id in use, so a signal to the group can reach no stranger.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 10  # between SIGTERM and SIGKILL


def main() -> None:
    if sys.platform == "linux":  # A process whose parent has ended becomes a child of this one, and not of init.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"{sys.argv[1]} can't be started: {error.strerror}.")
    is_over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_over.set())

    def await_end_of_input() -> None:
        os.read(0, 1)
        is_over.set()

    threading.Thread(target=await_end_of_input, daemon=True).start()
    started: set[psutil.Process] = set()  # Elsewhere, a process can be found only while its parent lives.
    while not is_over.wait(0.2) and command.poll() is None:
        started = {process for process in started if process.is_running()} | {*psutil.Process().children(True)}
    if command.returncode is not None:
        print(f"The command ended with the status {command.returncode}.", flush=True)
    end([*started, *psutil.Process().children(recursive=True)])


def end(processes: list[psutil.Process]) -> None:
    """psutil checks that a process id has not been reused before it sends a signal."""
    for send in (psutil.Process.terminate, psutil.Process.kill):
        for process in set(processes):
            with suppress(psutil.Error):
                send(process)
        processes = psutil.wait_procs([x for x in set(processes) if _is_alive(x)], GRACE_SECONDS)[1]
    if hasattr(os, "killpg"):
        os.killpg(os.getpid(), signal.SIGKILL)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    main()
