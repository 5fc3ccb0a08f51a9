"""Finds the optional SYCL module, and opens its devices."""

import functools
import importlib.machinery
import importlib.util
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from woqtool import _native
from woqtool.base.errors import InputError, Lacking, MachineError, first_line
from woqtool.base.text import human_bytes

INTERFACE = 2  # the version of the SYCL module's API that this code needs
DEVICE_NAME = re.compile(r"cpu|sycl(:\d{1,4})?")
BUILD = "Build it in a clone of woq with `make sycl`, or with `kernels/sycl/build PYTHON` for another environment."


def library_path() -> Path | None:
    folder = Path(_native.__file__).parent
    paths = (folder / f"_sycl{suffix}" for suffix in importlib.machinery.EXTENSION_SUFFIXES)
    return next((path for path in paths if path.exists()), None)


@functools.cache
def library() -> Any:
    path = library_path()
    spec = importlib.util.spec_from_file_location("woqtool._sycl", path) if path else None
    if spec is None or spec.loader is None:
        raise Lacking(f"woq's SYCL library is not installed. {BUILD}")
    os.environ.setdefault("SYCL_CACHE_PERSISTENT", "1")  # kernels are compiled for the device once, not at every start
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise MachineError(f"woq's SYCL library can't be loaded ({first_line(error)}). {BUILD}") from error
    if module.INTERFACE != INTERFACE:
        raise MachineError(f"woq's SYCL library was built for another version of woq. {BUILD}")
    return module


def list_devices() -> list[dict[str, Any]]:
    """Returns the SYCL devices, GPUs first."""
    if not (found := library().devices()):
        raise Lacking(
            "SYCL finds no device. Install a GPU's driver (Intel's compute runtime, for Level Zero or OpenCL), "
            "or intel-opencl-rt for the CPU."
        )
    return [{"device": f"sycl:{index}"} | facts | {"name": facts["name"].strip()} for index, facts in enumerate(found)]


@dataclass(frozen=True)
class Device:
    name: str
    kind: str
    memory: int
    largest_allocation: int
    handle: Any
    scratch: Any  # buffers for products whose inputs come from the host

    @property
    def free_bytes(self) -> int:
        """Returns the memory that woq has not allocated. SYCL doesn't report what other programs use."""
        return self.memory - self.handle.counts().allocated_bytes

    def require_room(self, needed: int, purpose: str, way_out: str) -> None:
        if needed > (free := self.free_bytes):
            raise MachineError(
                f"{purpose} needs {human_bytes(needed)} on {self.name}, which has {human_bytes(free)}. {way_out}"
            )


def open_device(name: str) -> Device:
    setting = os.environ.get("WOQ_SYCL_SUB_GROUP", "").strip()
    if setting not in ("", "8", "16", "32"):
        raise InputError(f"WOQ_SYCL_SUB_GROUP must be 8, 16 or 32, not {setting!r}.")
    return _open(int(name.partition(":")[2] or 0), int(setting or 0))


@functools.cache
def _open(index: int, sub_group: int) -> Device:
    devices = list_devices()
    if index >= len(devices):
        names = ", ".join(f"{device['device']} ({device['name']})" for device in devices)
        raise Lacking(f"There is no device sycl:{index}. This machine has {names}.")
    facts = devices[index]
    if sub_group and sub_group not in facts["sub_groups"]:
        raise MachineError(f"{facts['name']} has no sub-groups of {sub_group}. Unset WOQ_SYCL_SUB_GROUP.")
    handle = library().open(index, sub_group)
    scratch = library().Scratch(handle)
    return Device(facts["name"], facts["kind"], facts["memory"], facts["largest_allocation"], handle, scratch)
