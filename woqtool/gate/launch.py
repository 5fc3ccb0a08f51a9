"""A variant's `launch`: starts a server on a file, waits until it answers, and always ends it."""

import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, cast

from woqtool.base.errors import InputError, MachineError, WoqError
from woqtool.base.progress import notice, progress
from woqtool.engines.remote.api_keys import SERVE_VARIABLE, all_keys, key_for
from woqtool.engines.remote.client import KEY_VARIABLE, SHORTEST_SECRET, Client
from woqtool.engines.remote.description import chosen_model, listed_models
from woqtool.locations.model_files import ModelFiles
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.model_file import ModelFile
from woqtool.targets.file import FileTarget
from woqtool.targets.float_model import FloatTarget
from woqtool.targets.quantized import Quantized
from woqtool.targets.server import ServerTarget

if TYPE_CHECKING:  # The gguf package is slow to import.
    from woqtool.targets.gguf import GgufTarget

SUPERVISOR = Path(__file__).with_name("supervisor.py")
START_SECONDS = 600  # unless the variant has a `launch_timeout`
PLACEHOLDER = re.compile(r"\{(file|port|folder|modelfile)\}")
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
SHELL_SYNTAX = re.compile(r"&&?|\|\|?|;|\d?[<>].*")
NAMES_SECRET = re.compile(r"(key|token|secret|password)s?$", re.IGNORECASE)
LOG_LINES, LOG_BYTES = 20, 1 << 16


@dataclass(frozen=True)
class Command:
    """A command's words, which no shell reads. Leading words of the form NAME=VALUE set its environment."""

    words: tuple[str, ...]
    folder: Path  # where it runs

    @classmethod
    def parse(cls, text: str | list[str], folder: Path) -> "Command":
        try:
            command = cls(tuple(shlex.split(text) if isinstance(text, str) else text), folder)
        except ValueError as error:
            raise InputError(f"this command can't be read: {str(error).lower()}. Check its quotes.") from None
        if operator := next(filter(SHELL_SYNTAX.fullmatch, command.words), None):
            raise InputError(f"no shell reads this command, so it can't have {operator[:2]}. Use a script, or sh -c.")
        if len(command.assignments) == len(command.words) or not command.uses("port"):
            raise InputError("this must be a command with {port} in it, as in llama-server -m {file} --port {port}.")
        return command

    @property
    def assignments(self) -> list[str]:
        return list(takewhile(ASSIGNMENT.match, self.words))

    def uses(self, placeholder: str) -> bool:
        return any(f"{{{placeholder}}}" in word for word in self.words)

    def filled(self, values: Mapping[str, object]) -> tuple[list[str], dict[str, str]]:
        """Returns the arguments and the environment. In the script after a shell's -c, a value is quoted."""

        def fill(word: str, quote: Callable[[str], str] = str) -> str:
            return PLACEHOLDER.sub(lambda match: quote(str(values[match[1]])), word)

        # A server that is being tested has no need of the keys for other servers.
        environment = {name: value for name, value in os.environ.items() if name not in (KEY_VARIABLE, SERVE_VARIABLE)}
        environment |= dict(fill(word).split("=", 1) for word in self.assignments)
        rest = self.words[len(self.assignments) :]
        scripts = [word for flag, word in pairwise(rest) if re.fullmatch(r"-[a-z]*c", flag) and " " in word]
        return [fill(word, shlex.quote if word in scripts else str) for word in rest], environment

    def require_program(self) -> None:
        (program, *_), environment = self.filled(dict.fromkeys(("file", "port", "folder", "modelfile"), ""))
        is_path = os.sep in program or "/" in program
        if not shutil.which(self.folder / program if is_path else program, path=environment.get("PATH")):
            raise MachineError(
                f"`launch` needs the program {program}, which is not found. Install it, or give its path."
            )

    def without_secrets(self, text: str) -> str:
        """Redacts woq's keys from a server's log, and any value that it was given under a name like theirs."""
        words = [*self.words, *(part.strip("'\";") for word in self.words for part in word.split())]  # also a script's
        pairs = [*pairwise(words), *(word.split("=", 1) for word in words if "=" in word), *os.environ.items()]
        hidden = [*all_keys(), *(value for name, value in pairs if NAMES_SECRET.search(name))]
        for secret in sorted((x for x in hidden if len(x) >= SHORTEST_SECRET), key=len, reverse=True):
            text = text.replace(secret, "[the key]")
        return text


class LaunchedServer(ServerTarget):
    """A server that has no URL until `running` starts it. Each start gives a target with this one's identity."""

    def __init__(
        self,
        command: Command,
        seconds: float,
        served_name: str | None,
        source: Callable[[], ModelFiles],
        beside: Iterable[object],
    ) -> None:
        super().__init__("the launched server", served_name, source, "", secrets.token_hex(16))
        self.command, self._seconds, self._beside = command, seconds, list(beside)

    def require_reachable(self, needs: Iterable[tuple[str, str]]) -> None:
        self.command.require_program()

    def require_log_probabilities(self) -> None:
        """Does nothing, since only the running server can be asked."""

    @contextmanager
    def running(self, file: Quantized, model: FloatTarget) -> Iterator[ServerTarget]:
        """If the server ends by itself, an error of the block's is raised again with the end of the server's log."""
        with tempfile.TemporaryDirectory(prefix="woq-", ignore_cleanup_errors=True) as scratch:
            port, log = _free_port(), Path(scratch, "log")
            (folder := Path(scratch, "work")).mkdir()
            paths = [path.absolute() for path in cast(FileTarget[ModelFile], file).file.paths().values()]
            values = {"file": paths[0], "port": port, "folder": folder, "modelfile": Path(scratch, "Modelfile")}
            if self.command.uses("modelfile"):
                _write_modelfile(Path(scratch, "Modelfile"), cast("GgufTarget", file), paths, model)
            url = f"http://127.0.0.1:{port}/v1"
            key = key_for(url, self._beside)
            with self._started(values, log) as process:
                try:
                    self._wait(Client(url, key, ""), process)
                    yield ServerTarget(url, self._served_name, self._source, key, self._run)
                except WoqError as error:
                    has_died = _ends_soon(process)
                    if not has_died and not isinstance(error, MachineError):
                        raise
                    raise self._failure(error, has_died, log) from None

    @contextmanager
    def _started(self, values: Mapping[str, object], log: Path) -> Iterator["subprocess.Popen[bytes]"]:
        arguments, environment = self.command.filled(values)
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-P", SUPERVISOR, *arguments],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=self.command.folder,
                env=environment,
                start_new_session=True,
            )
        with process:  # Leaving the block closes the supervisor's input, and waits for it.
            yield process

    def _wait(self, client: Client, process: "subprocess.Popen[bytes]") -> None:
        """Returns once the server lists its model. llama-server answers 503 while it loads, and Ollama lists none."""
        started = latest = time.monotonic()
        with progress("Waiting for the server", self._seconds, logged=False) as advance:
            while process.poll() is None:
                if _is_ready(client, self._served_name, self._seconds - (latest - started)):
                    return
                time.sleep(0.2)
                advance(time.monotonic() - latest)
                if (latest := time.monotonic()) - started > self._seconds:
                    raise MachineError(
                        f"The launched server listed no model at /v1/models within {self._seconds:g} s. "
                        "Check that it listens on 127.0.0.1 at {port}, or raise `launch_timeout`."
                    )
        raise MachineError("It never answered.")

    def _failure(self, error: WoqError, has_died: bool, log: Path) -> MachineError:
        with log.open("rb") as file:
            file.seek(start := max(log.stat().st_size - LOG_BYTES, 0))
            text = self.command.without_secrets(file.read().decode(errors="replace"))
        lines = [line[:300] for line in text.splitlines()[bool(start) :] if line.strip()][-LOG_LINES:]
        notice("\n  ".join(["The launched server's log ends:", *lines]))
        cause = f"The launched server has ended, and must run in the foreground until woq ends it. {error}"
        return MachineError(f"{cause if has_died else error} Its log ends: {' | '.join(lines[-5:]) or '(nothing)'}")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _is_ready(client: Client, served_name: str | None, seconds: float) -> bool:
    try:
        names = listed_models(client.ask_once(f"{client.url}/models", None, max(seconds, 1)))
    except urllib.error.HTTPError as error:
        with error:  # The next request reports a wrong key, and a server with a `served_name` needs no list.
            return error.code in (401, 403) or (error.code == 404 and served_name is not None)
    except Exception:
        return False
    return bool(names) and (served_name is None or chosen_model(names, served_name) is not None)


def _ends_soon(process: "subprocess.Popen[bytes]") -> bool:
    try:
        process.wait(0.5)
    except subprocess.TimeoutExpired:
        return False
    return True


def _write_modelfile(path: Path, file: "GgufTarget", parts: list[Path], model: FloatTarget) -> None:
    """Writes the Modelfile that `ship` would, beside links to the file under names that need no quoting."""
    names = [f"model-{number}.gguf" for number in range(len(parts))]
    for name, part in zip(names, parts, strict=True):
        path.with_name(name).symlink_to(part)
    path.write_bytes(file.modelfile(names, model, RuntimeOptions(engine="torch")).text.encode())
