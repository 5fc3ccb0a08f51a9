"""The executor for a Ray cluster: one actor on each node, which runs one job at a time on all its CPUs."""

import functools
import logging
import operator
import pickle
import socket
import threading
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import xxhash

from woqtool.base.errors import InputError, Lacking, MachineError, first_line
from woqtool.base.files import atomic_write, file_digest
from woqtool.base.progress import notice, notice_once
from woqtool.gate.executors.interface import GroupLost, WorkerGroup, parallel_map
from woqtool.gate.executors.ray_node import PIECE_BYTES, Node, Parcel
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.interface import Target

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise MachineError("--ray needs Ray. Install woq with its extra: pip install '.[ray]' in a clone.") from error

CONNECT_SECONDS = 5
START_SECONDS = 120  # the time that a node gets to free its CPUs and start an actor
ATTEMPTS = 3  # Without a limit, a job that kills its worker, as by running out of memory, would retry for ever.


class _NodeHandle:
    """The driver's side of one node."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.id = description["NodeID"]
        self.name = f"{description['NodeManagerAddress']} ({self.id[:8]})"
        self._resources = description["Resources"]
        self.alive, self.busy = True, False
        self.loaded: object = None  # the weights of its last job, which it still has loaded
        self.start()

    def start(self) -> None:
        cpus, here = self._resources["CPU"], NodeAffinitySchedulingStrategy(self.id, soft=False)
        options = {"num_cpus": cpus, "num_gpus": self._resources.get("GPU", 0), "scheduling_strategy": here}
        self.actor = ray.remote(Node).options(**options).remote(max(1, int(cpus)))

    def restart(self) -> None:
        if self.alive:
            notice(f"The worker on {self.name} was lost, so its work runs again.")
            ray.kill(self.actor)
            self.start()
            self.verify()

    def verify(self) -> None:
        """Stops using this node, with a notice, unless its actor has started and runs the same version of woq."""
        try:
            digest = ray.get(self.actor.run.remote("source_digest"), timeout=START_SECONDS)[0]
            reason = None if digest == Node.source_digest() else "it has another version of woq"
        except ray.exceptions.GetTimeoutError:
            reason = f"its CPUs were not free within {START_SECONDS} s"
        except ray.exceptions.RayError as error:
            reason = f"it is gone, or woq can't start there ({str(error).strip().splitlines()[-1][:200]})"
        if reason:
            notice(f"The node {self.name} is left out: {reason}.")
            self.stop()

    def stop(self) -> None:
        self.alive = False
        with suppress(ray.exceptions.RayError):
            ray.kill(self.actor)

    def run(self, name: str, *arguments: Any) -> Any:
        if not self.alive:  # after Ctrl-C, another call would make Ray start itself again
            raise GroupLost
        result, error, notices = ray.get(self.actor.run.remote(name, *arguments))
        for text in notices:
            notice_once(text)
        if error is not None:
            raise error
        return result

    def signature(self, options: RuntimeOptions, solver_device: str) -> Any:
        """Returns the node's signature for these options, or the error that says why it can't run them."""
        for _ in range(1 + ATTEMPTS):
            try:
                return self.run("signature", options, solver_device)
            except MachineError as error:
                return error
            except ray.exceptions.RayError:
                self.restart()
            if not self.alive:
                break
        return MachineError(f"The worker on {self.name} was lost.")

    def work(self, method: str, arguments: list[Any], output: Path | None) -> Any:
        """Calls a method of Worker. With `output`, fetches the file that the method writes to that path."""
        if output is None:
            return self.run("work", method, *arguments)
        self.run("produce", method, *arguments)
        with atomic_write(output) as file:
            while piece := self.run("send", file.tell()):
                file.write(piece)
        return None


class RayExecutor:
    def __init__(self, address: str) -> None:
        self._connected = not ray.is_initialized()
        if self._connected:
            _connect(address)
        self._changed = threading.Condition()
        self._signatures: dict[tuple[RuntimeOptions, str], dict[_NodeHandle, Any]] = {}
        self._chosen: dict[Hashable, str] = {}
        self._load: Counter[str] = Counter()
        self._parcel = functools.cache(_make_parcel)
        self._members = [_NodeHandle(node) for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        parallel_map(_NodeHandle.verify, self._members, max(len(self._members), 1))
        self.width = sum(member.alive for member in self._members)
        if not self.width:
            self.close()
            raise MachineError(f"No node of {address} can work. Each needs free CPUs, and this version of woq.")

    def group(self, options: RuntimeOptions, job: Hashable, solver_device: str = "cpu") -> WorkerGroup:
        """Picks a job's nodes. Each is asked once per set of options: the runner does that before any node is busy."""
        key = (options, solver_device)
        if key not in self._signatures:
            self._signatures[key] = {node: node.signature(*key) for node in self._members if node.alive}
        with self._changed:
            replies = {member: reply for member, reply in self._signatures[key].items() if member.alive}
            able = {member: reply for member, reply in replies.items() if isinstance(reply, dict)}
            if not able:
                faults = [reply for reply in replies.values() if not isinstance(reply, Lacking)]
                reason = next(iter(faults or replies.values()), "All have been lost.")
                raise (Lacking if replies and not faults else MachineError)(f"No node can run this. {reason}")
            # Nodes of different kinds may give different results, so a job stays on one kind: the least loaded.
            kinds = {member: repr(signature | {"threads": None}) for member, signature in able.items()}
            if self._chosen.get((key, job)) not in kinds.values():
                gpus = [kind for member, kind in kinds.items() if able[member].get("gpu")]  # preferred to CPU devices
                sizes = Counter(gpus or kinds.values())
                self._chosen[key, job] = min(sorted(sizes), key=lambda kind: (self._load[kind] + 1) / sizes[kind])
                self._load[self._chosen[key, job]] += 1
            members = [member for member, kind in kinds.items() if kind == self._chosen[key, job]]
        used: set[str] = set()
        signature = able[members[0]] | {"threads": options.threads}
        return WorkerGroup(functools.partial(self._call, members, used), signature, len(members), used)

    def close(self) -> None:
        with self._changed:
            for member in self._members:
                member.stop()
            self._changed.notify_all()
        if self._connected:
            ray.shutdown()

    def _call(
        self, members: list[_NodeHandle], used: set[str], method: Any, *arguments: Any, output: Path | None = None
    ) -> Any:
        """Does a WorkerGroup's call on a free node, whose name it adds to `used`. Retries if the worker is lost."""
        for _ in range(ATTEMPTS):
            member = self._lease(members, arguments[0])
            try:
                try:
                    result = member.work(method.__name__, [self._deliver(member, one) for one in arguments], output)
                finally:
                    member.run("finish")
                used.add(member.name)
                return result
            except ray.exceptions.RayError:
                member.restart()
            finally:
                with self._changed:
                    member.busy = False
                    self._changed.notify_all()
        raise MachineError(f"This work lost its worker {ATTEMPTS} times. Check the nodes' memory.")

    def _lease(self, members: list[_NodeHandle], weights: object) -> _NodeHandle:
        with self._changed:
            while not (free := [member for member in members if member.alive and not member.busy]):
                if not any(member.alive for member in members):
                    raise GroupLost
                self._changed.wait()
            member = max(free, key=lambda member: member.loaded == weights)
            member.busy, member.loaded = True, weights
            return member

    def _deliver(self, member: _NodeHandle, argument: Any) -> Any:
        if not isinstance(argument, Path | Target):
            return argument
        parcel, files = self._parcel(argument)
        if not member.run("has", parcel):
            for name, path in files.items():
                with path.open("rb") as file:
                    for offset in range(0, max(path.stat().st_size, 1), PIECE_BYTES):
                        member.run("receive", name, offset, file.read(PIECE_BYTES))
            member.run("keep", parcel)
        return parcel


def _connect(address: str) -> None:
    """Joins a cluster. It tries the address first, since Ray would retry a wrong address for minutes."""
    if address != "auto":
        try:
            parts = urlsplit(address if "://" in address else f"//{address}")
            if parts.scheme not in ("", "ray") or not parts.hostname or not parts.port:
                raise ValueError(address)
            socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
        except ValueError as error:
            raise InputError(f"--ray takes HOST:PORT, ray://HOST:PORT or auto, not {address!r}.") from error
        except OSError as error:
            raise MachineError(f"Nothing answers at {address} ({first_line(error)}). Start the cluster.") from error
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise MachineError(
            f"Can't join the Ray cluster at {address}: {first_line(error)}. Run woq on one of its nodes, or use ray://."
        ) from error


def _make_parcel(argument: Path | Target) -> tuple[Parcel, Mapping[str, Path]]:
    if isinstance(argument, Target):
        files, reopen = argument.shipment()
    else:
        files, reopen = {argument.name: argument}, operator.methodcaller("joinpath", argument.name)
    digests = [(name, file_digest(path)) for name, path in files.items()]
    return Parcel(xxhash.xxh3_128_hexdigest(pickle.dumps([reopen, digests])), reopen), files
