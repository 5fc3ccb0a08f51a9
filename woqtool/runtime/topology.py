"""The cores that this process may use: their kinds, siblings and NUMA nodes."""

import functools
import math
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from woqtool import _native
from woqtool.runtime.hardware import cpu_quota, read_setting

KINDS = ("performance", "efficiency", "low-power")
# Linux rates each Arm core out of 1024. Middle cores score nearly as much as the prime core, little ones under half.
LITTLE_CAPACITY = 0.6


@dataclass(frozen=True)
class Core:
    cpus: tuple[int, ...]  # the core's logical CPUs (SMT siblings) that are in this process's affinity mask
    kind: str
    node: int


@dataclass(frozen=True)
class Topology:
    cores: tuple[Core, ...]  # the fastest first
    quota: float | None  # in CPUs

    @property
    def default_threads(self) -> int:
        """Returns one thread for each core, within the quota. An SMT sibling adds little to kernels that saturate a
        core, and a low-power core, which is outside the last-level cache, slows the other threads."""
        useful = sum(core.kind != "low-power" for core in self.cores) or len(self.cores)
        return max(1, min(useful, math.floor(self.quota or useful), _native.MAX_THREADS))

    def homes(self) -> list[list[int]]:
        """Returns the CPUs on which each of the pool's helper threads may run: those of one kind on one NUMA node. The
        list is empty if all cores are alike."""
        groups: dict[tuple[str, int], list[int]] = {}
        for core in self.cores:
            groups.setdefault((core.kind, core.node), []).extend(core.cpus)
        if len(groups) < 2:
            return []
        # The calling thread takes the first core. SMT siblings are used only after every core has a thread.
        seats = [*self.cores[1:], *(core for core in self.cores for _ in core.cpus[1:])]
        return [sorted(groups[core.kind, core.node]) for core in seats]


def _cpu_list(path: Path) -> set[int]:
    """Reads a list of CPUs such as 0-3,8."""
    ranges = (part.split("-") for part in read_setting(path).split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def read_topology(root: Path, allowed: set[int]) -> Topology:
    devices = root / "sys/devices"
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in sorted(allowed)}
    siblings = {cpu: _cpu_list(folder / "topology/thread_siblings_list") for cpu, folder in folders.items()}
    if not all(siblings.values()):  # Without sysfs, only the number of cores is known.
        count = min(len(allowed), psutil.cpu_count(logical=False) or len(allowed))
        return Topology(tuple(Core((cpu,), KINDS[0], 0) for cpu in sorted(allowed)[:count]), cpu_quota(root))

    atoms = _cpu_list(devices / "cpu_atom/cpus") | _cpu_list(devices / "cpu_lowpower/cpus")
    capacity_files = devices.glob("system/cpu/cpu[0-9]*/cpu_capacity")
    capacities = {int(path.parent.name[3:]): int(read_setting(path)) for path in capacity_files}
    any_l3 = any(devices.glob("system/cpu/cpu[0-9]*/cache/index3"))
    node_files = devices.glob("system/node/node[0-9]*/cpulist")
    nodes = {cpu: int(path.parent.name[4:]) for path in node_files for cpu in _cpu_list(path)}

    def kind(cpu: int) -> str:
        if cpu in atoms:
            return "low-power" if any_l3 and not (folders[cpu] / "cache/index3").exists() else "efficiency"
        little = not atoms and cpu in capacities and capacities[cpu] < LITTLE_CAPACITY * max(capacities.values())
        return "efficiency" if little else "performance"

    cores = {Core(tuple(sorted(siblings[cpu] & allowed)), kind(cpu), nodes.get(cpu, 0)) for cpu in allowed}
    fastest_first = sorted(cores, key=lambda core: (KINDS.index(core.kind), core.node, core.cpus))
    return Topology(tuple(fastest_first), cpu_quota(root))


def read_macos_topology(sysctl: str) -> Topology | None:
    """Parses `sysctl hw`, which lists the fastest cores first. The CPU numbers are made up: macOS pins no thread."""
    names = dict(re.findall(r"^hw\.perflevel(\d+)\.name: (.*)$", sysctl, re.MULTILINE))
    cores: list[Core] = []
    for level, count in sorted(re.findall(r"^hw\.perflevel(\d+)\.physicalcpu: (.*)$", sysctl, re.MULTILINE)):
        name = names.get(level, "performance" if level == "0" else "efficiency")
        kind = "efficiency" if name.lower() == "efficiency" else "performance"
        cores += [Core((cpu,), kind, 0) for cpu in range(len(cores), len(cores) + int(count))]
    return Topology(tuple(cores), None) if cores else None


def this_machine() -> Topology:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return _cached_topology(frozenset(allowed))


@functools.cache
def _cached_topology(allowed: frozenset[int]) -> Topology:
    if sys.platform == "darwin":
        report = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True, check=False).stdout
        if topology := read_macos_topology(report):
            return topology
    return read_topology(Path("/"), set(allowed))
