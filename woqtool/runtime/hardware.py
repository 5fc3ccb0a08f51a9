"""This machine's instruction sets, CPU quota and memory, within the limits that a container sets."""

import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from woqtool import _native
from woqtool.base.errors import MachineError
from woqtool.base.text import human_bytes


def usable_isas() -> list[str]:
    """Returns the ISAs that this CPU and this build can run, from the least preferred to the most."""
    return [isa.name for isa in _native.all_isas() if isa.usable]


def unbuilt_isas() -> list[str]:
    """Returns the ISAs that this CPU has, but that the compiler was too old to build."""
    return [isa.name for isa in _native.all_isas() if isa.supported and not isa.usable]


def features_of(name: str) -> list[str]:
    isa = next(isa for isa in _native.all_isas() if isa.name == name)
    return (features_of(isa.base) if isa.base else []) + isa.features.split()


def cpu_name() -> str:
    cpuinfo = read_setting(Path("/proc/cpuinfo"))
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", cpuinfo, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def read_setting(path: Path) -> str:
    """Returns the text of a file under /proc or /sys, or "" on a system that lacks it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup (v1 or v2) and of its ancestors. Each may set a limit."""
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def cpu_quota(root: Path = Path("/")) -> float | None:
    """Returns how many CPUs' worth of time the cgroup may use, or None if there is no limit."""
    quotas = []
    for folder in _cgroup_folders(root, "cpu"):
        version_1 = [read_setting(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        quota, period = read_setting(folder / "cpu.max").split() or version_1
        if quota.isdecimal():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def available_memory(root: Path = Path("/")) -> int:
    available = [psutil.virtual_memory().available]
    for folder in _cgroup_folders(root, "memory"):
        limit = read_setting(folder / "memory.max") or read_setting(folder / "memory.limit_in_bytes")
        if limit.isdecimal():
            available.append(int(limit) - psutil.Process().memory_info().rss)
    return max(0, min(available))


def require_memory(needed: int, purpose: str, way_out: str) -> None:
    available = available_memory()
    if needed > available:
        raise MachineError(
            f"{purpose} needs {human_bytes(needed)} of memory, and {human_bytes(available)} is available. {way_out}"
        )
