"""How a model is run: the user's options, checked against this machine."""

import os
from dataclasses import dataclass
from typing import Any

from woqtool import _native
from woqtool.engine import hardware, selftest, sycl, topology
from woqtool.engine.device_matrix import DeviceMatrix
from woqtool.engine.matrix import COMPUTE_TYPES, Matrix
from woqtool.errors import InputError, Lacking, require_choice, require_count
from woqtool.progress import notice_once
from woqtool.quant.weight import QuantizedWeight

COMPUTES = ("auto", *COMPUTE_TYPES)
ENGINES = ("auto", "native", "torch")
DEVICES = ("cpu", "sycl", "sycl:N")
ISAS = ("auto", *(isa.name for isa in _native.all_isas()))


@dataclass(frozen=True)
class RuntimeOptions:
    """None stands for the environment's WOQ_ISA or WOQ_THREADS, and failing that for the machine's best."""

    compute: str = "auto"
    isa: str | None = None
    threads: int | None = None
    engine: str = "auto"
    device: str = "cpu"
    context: int | None = None

    def __post_init__(self) -> None:
        require_choice("--compute", self.compute, COMPUTES)
        require_choice("--isa", self.isa or "auto", ISAS)
        require_count("--threads", self.threads, most=_native.MAX_THREADS)
        require_choice("--engine", self.engine, ENGINES)
        if not (isinstance(self.device, str) and sycl.DEVICE_NAME.fullmatch(self.device)):
            raise InputError(f"--device must be one of {', '.join(DEVICES)}, not {self.device!r}.")
        require_count("--context", self.context, least=2)

    def resolve(self) -> "Runtime":
        isa = self.isa or os.environ.get("WOQ_ISA", "").strip().lower() or "auto"
        require_choice("WOQ_ISA", isa, ISAS)
        usable = hardware.usable_isas()
        unbuilt = hardware.unbuilt_isas()
        if isa in unbuilt:
            raise Lacking(f"This woq was built without {isa}. Install it again with a newer compiler and binutils.")
        if isa == "auto" and unbuilt and ISAS.index(unbuilt[-1]) > ISAS.index(usable[-1]):
            notice_once(f"This CPU has {unbuilt[-1]}, which woq was built without: a newer compiler would be faster.")
        if isa != "auto" and isa not in usable:
            raise Lacking(f"This CPU can't run the ISA {isa}. Choose among {', '.join(usable)}, or auto.")
        isa = _first_sound(usable if isa == "auto" else usable[: usable.index(isa) + 1])
        if self.device != "cpu":
            if (device := sycl.open_device(self.device)).kind == "cpu" and self.device == "sycl":
                notice_once(f"SYCL finds no GPU, so the device is the CPU, {device.name}. A GPU needs its driver.")
            if self.compute in ("int8", "bf16"):
                notice_once(f"On a SYCL device --compute {self.compute} only rounds the activations: auto is faster.")
        elif self.compute == "bf16" and "AVX512BF16" not in hardware.features_of(isa):
            notice_once(f"woq has no bf16 instructions on {isa}, so --compute bf16 will be slower here than auto.")
        automatic = self.compute == "auto"
        return Runtime(
            isa=isa,
            compute=("int8" if self.device == "cpu" else "fp32") if automatic else self.compute,
            # A final norm's outlier channels swamp the rest of their int8 block. In GPT-2's head that costs a
            # third as much KL as int4 weights do in the whole model.
            head_compute="fp32" if automatic else self.compute,
            threads=self.threads or _threads_from_environment() or topology.this_machine().default_threads,
            device=self.device,
            kv_cache="fp32" if self.compute == "fp32" else "fp16",
        )


@dataclass(frozen=True)
class Runtime:
    isa: str
    compute: str
    head_compute: str
    threads: int
    device: str
    kv_cache: str  # the native engine's

    def facts(self) -> dict[str, Any]:
        """What to record beside a result."""
        facts = {name: value for name, value in vars(self).items() if name != "kv_cache"}
        return facts | ({} if self.device == "cpu" else {"device_name": sycl.open_device(self.device).name})

    def matrix(self, weight: QuantizedWeight, compute: str, beside_torch: bool = False) -> Matrix | DeviceMatrix:
        if self.device == "cpu":
            return Matrix(weight, self.isa, compute, self.executor(beside_torch))
        return DeviceMatrix(weight, sycl.open_device(self.device), compute)

    def compute_for(self, role: str) -> str:
        return self.compute if role == "linear" else self.head_compute

    def executor(self, beside_torch: bool = False) -> _native.Executor:
        _native.place_helpers(topology.this_machine().homes())
        return _native.Executor(self.threads, borrow_openmp=beside_torch)


def _first_sound(candidates: list[str]) -> str:
    """The best candidate that has run on real hardware, or that agrees with the scalar kernels here."""
    proven = {isa.name for isa in _native.all_isas() if isa.run_on_hardware}
    *rest, best = candidates
    if best in proven or not (fault := selftest.disagreement(best)):
        return best
    instead = _first_sound(rest)
    notice_once(f"The {best} kernels disagree with the scalar ones on this CPU ({fault}), so woq uses {instead}.")
    return instead


def _threads_from_environment() -> int | None:
    text = os.environ.get("WOQ_THREADS", "").strip()
    if not text:
        return None
    if not text.isdecimal() or not 1 <= int(text) <= _native.MAX_THREADS:
        raise InputError(f"WOQ_THREADS must be a whole number from 1 to {_native.MAX_THREADS}, not {text!r}.")
    return int(text)
