"""A Ray cluster as an executor: one actor on each node, which takes one piece of work at a time on all its CPUs."""

import functools
import logging
import operator
import pickle
import socket
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import xxhash

from woqtool.base.errors import InputError, Lacking, MachineError, first_line
from woqtool.base.files import atomic_write, file_digest
from woqtool.base.progress import notice, notice_once
from woqtool.gate.executors.interface import GroupLost, WorkerGroup, side_by_side
from woqtool.gate.executors.ray_node import PIECE_BYTES, Node, Parcel, source_digest
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.interface import Target

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise MachineError("--ray needs Ray. Install woq with its extra: pip install '.[ray]' in a clone.") from error

R = TypeVar("R")

CONNECT_SECONDS = 5
START_SECONDS = 120  # for a node to free its CPUs and start an actor
ATTEMPTS = 3  # work that kills its worker, as by running out of memory, would otherwise go on for ever


class _NodeHandle:
    """The driver's side of one node."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.id = description["NodeID"]
        self.name = f"{description['NodeManagerAddress']} ({self.id[:8]})"
        self._resources = description["Resources"]
        self.alive, self.busy = True, False
        self.latest: object = None  # the weights that it worked on last, and still has loaded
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
            self.greet()

    def greet(self) -> None:
        """Leaves it out, with a notice, unless it has started and runs this very woq."""
        try:
            same = ray.get(self.actor.run.remote("version"), timeout=START_SECONDS)[0] == source_digest()
            reason = None if same else "it has another version of woq"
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


class RayExecutor:
    def __init__(self, address: str) -> None:
        self._connected = not ray.is_initialized()
        if self._connected:
            _connect(address)
        self._changed = threading.Condition()
        self._offers: dict[tuple[RuntimeOptions, str], dict[_NodeHandle, Any]] = {}
        self._chosen: dict[Hashable, str] = {}
        self._load: Counter[str] = Counter()
        self._parcel: Callable[[Any], tuple[Parcel, list[Path]]] = functools.cache(_describe)
        self._members = [_NodeHandle(node) for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        side_by_side(_NodeHandle.greet, self._members, max(len(self._members), 1))
        self.width = sum(member.alive for member in self._members)
        if not self.width:
            self.close()
            raise MachineError(f"No node of {address} can work. Each needs free CPUs, and this version of woq.")

    def group(self, options: RuntimeOptions, job: Hashable, solver_device: str = "cpu") -> WorkerGroup:
        """Nodes are asked once for each set of options. The runner asks before any is busy, so that is quick."""
        key = (options, solver_device)
        if key not in self._offers:
            self._offers[key] = {member: _offer(member, *key) for member in self._members if member.alive}
        with self._changed:
            offers = {member: offer for member, offer in self._offers[key].items() if member.alive}
            kinds = {
                member: repr(offer | {"threads": None}) for member, offer in offers.items() if isinstance(offer, dict)
            }
            if not kinds:
                faults = [offer for offer in offers.values() if not isinstance(offer, Lacking)]
                reason = next(iter(faults or offers.values()), "All have been lost.")
                raise (Lacking if offers and not faults else MachineError)(f"No node can run this. {reason}")
            if (
                self._chosen.get((key, job)) not in kinds.values()
            ):  # unlike nodes don't share a variant, so they take turns
                gpus = [kind for member, kind in kinds.items() if offers[member].get("gpu")]  # before CPU devices
                sizes = Counter(gpus or kinds.values())
                self._chosen[key, job] = min(sorted(sizes), key=lambda kind: (self._load[kind] + 1) / sizes[kind])
                self._load[self._chosen[key, job]] += 1
            members = [member for member, kind in kinds.items() if kind == self._chosen[key, job]]
            return _NodeGroup(self, members, offers[members[0]] | {"threads": options.threads})

    def close(self) -> None:
        with self._changed:
            for member in self._members:
                member.stop()
            self._changed.notify_all()
        if self._connected:
            ray.shutdown()

    def attempt(self, members: list[_NodeHandle], arguments: tuple[Any, ...], work: Callable[..., R]) -> tuple[R, str]:
        """`work` gets a free member, and the arguments as that knows them. Returns its result and the member's name."""
        for _ in range(ATTEMPTS):
            member = self._lease(members, arguments[0])
            try:
                try:
                    return work(member, *(self._deliver(member, argument) for argument in arguments)), member.name
                finally:
                    member.run("finish")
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
            member = max(free, key=lambda member: member.latest == weights)
            member.busy, member.latest = True, weights
            return member

    def _deliver(self, member: _NodeHandle, argument: Any) -> Any:
        if not isinstance(argument, Path | Target):
            return argument
        parcel, paths = self._parcel(argument)
        if not member.run("has", parcel):
            for name, path in zip(parcel.names, paths, strict=True):
                with path.open("rb") as file:
                    for offset in range(0, max(path.stat().st_size, 1), PIECE_BYTES):
                        member.run("receive", name, offset, file.read(PIECE_BYTES))
            member.run("keep", parcel)
        return parcel


class _NodeGroup:
    def __init__(self, cluster: RayExecutor, members: list[_NodeHandle], signature: dict[str, Any]) -> None:
        self._cluster, self._members = cluster, members
        self.signature, self.size = signature, len(members)
        self.used: set[str] = set()

    def call(self, method: Callable[..., R], *arguments: Any) -> R:
        result, name = self._cluster.attempt(
            self._members, arguments, lambda member, *sent: member.run("work", method.__name__, *sent)
        )
        self.used.add(name)
        return result

    def produce(self, method: Callable[..., None], output: Path, *arguments: Any) -> None:
        def work(member: _NodeHandle, *sent: Any) -> None:
            member.run("produce", method.__name__, *sent)
            with atomic_write(output) as file:
                while piece := member.run("send", file.tell()):
                    file.write(piece)

        self._cluster.attempt(self._members, arguments, work)


def _connect(address: str) -> None:
    """Left to itself, Ray retries a wrong address for minutes."""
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


def _offer(member: _NodeHandle, options: RuntimeOptions, solver_device: str, attempts: int = ATTEMPTS) -> Any:
    """A signature, or the reason for none."""
    lost = MachineError(f"The worker on {member.name} was lost.")
    try:
        return member.run("offer", options, solver_device)
    except MachineError as error:
        return error
    except ray.exceptions.RayError:
        member.restart()
        return _offer(member, options, solver_device, attempts - 1) if member.alive and attempts else lost


def _describe(argument: Path | Target) -> tuple[Parcel, list[Path]]:
    if isinstance(argument, Target):
        files, reopen = argument.shipment()
    else:
        files, reopen = {argument.name: argument}, operator.methodcaller("joinpath", argument.name)
    digests = [(name, file_digest(path)) for name, path in files.items()]
    return Parcel(xxhash.xxh3_128_hexdigest(pickle.dumps([reopen, digests])), tuple(files), reopen), list(
        files.values()
    )
