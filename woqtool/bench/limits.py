"""Measures this machine's peak arithmetic rate and memory bandwidth."""

from pathlib import Path

from woqtool import _native
from woqtool.runtime import hardware
from woqtool.runtime.matrix import COMPUTE_TYPES
from woqtool.runtime.options import Runtime


def uncached_bytes() -> int:
    """Returns several times the size of the last-level caches, so that cycling through as many bytes reads memory."""
    caches = {
        hardware.read_setting(folder / "shared_cpu_list"): int(hardware.read_setting(folder / "size").rstrip("K") or 0)
        for folder in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3")
    }
    return min(max(4 * 1024 * sum(caches.values()), 256 << 20), hardware.available_memory() // 8)


def bandwidth(runtime: Runtime) -> float:
    """Returns the rate that the fastest of several plain loops sustains in reading memory, in bytes a second."""
    return _native.bandwidth_limit(uncached_bytes(), runtime.team())


def measure(runtime: Runtime) -> dict[str, float]:
    """Returns each compute type's operations a second, or 0 if unknown, and the bandwidth under "bytes". Without bf16
    instructions, bf16's limit is fp32's."""
    arithmetic = {name: _native.arithmetic_limit(runtime.isa, name, runtime.team()) for name in COMPUTE_TYPES}
    return arithmetic | {"bytes": bandwidth(runtime)}
