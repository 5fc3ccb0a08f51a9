"""The user's options for running a model, and the runtime that they resolve to on this machine."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from woqtool import _native
from woqtool.base.errors import InputError, Lacking
from woqtool.base.option import check_options, one_of, option, require, whole
from woqtool.base.progress import notice_once
from woqtool.quant.weight import QuantizedWeight
from woqtool.runtime import hardware, selftest, sycl, topology
from woqtool.runtime.device_matrix import DeviceMatrix
from woqtool.runtime.matrix import COMPUTE_TYPES, TWO_TERMS, Matrix

COMPUTES = ("auto", *COMPUTE_TYPES)
KV_DTYPES = ("auto", "fp32", "fp16", "int8")
ENGINES = ("auto", "native", "torch", "llama.cpp", "transformers")
ISAS = ("auto", *(isa.name for isa in _native.all_isas()))
DEVICES = replace(
    one_of(("cpu", "sycl", "sycl:N")),
    holds=lambda name: isinstance(name, str) and bool(sycl.DEVICE_NAME.fullmatch(name)),
    json_schema={"type": "string", "pattern": f"^({sycl.DEVICE_NAME.pattern})$", "examples": ["cpu", "sycl"]},
)
THREADS = whole(most=_native.MAX_THREADS)
runtime_option = partial(option, panel="Runtime")


@dataclass(frozen=True)
class RuntimeOptions:
    compute: str = runtime_option("auto", one_of(COMPUTES), "The arithmetic. auto is int8 wherever that is safe.")
    isa: str | None = runtime_option(
        None, replace(one_of(ISAS), metavar="NAME"), f"The highest instruction set: {', '.join(ISAS)}. Also WOQ_ISA."
    )
    threads: int | None = runtime_option(None, THREADS, "By default, one for each core. Also WOQ_THREADS.")
    engine: str = runtime_option(
        "auto",
        one_of(ENGINES),
        "What runs the model. auto is woq's own for a checkpoint, and the usual one for others.",
    )
    device: str = runtime_option("cpu", DEVICES, "Where the model runs.")
    context: int | None = runtime_option(None, whole(least=2), "The most tokens that the model sees at once.")
    kv_dtype: str = runtime_option("auto", one_of(KV_DTYPES), "The native engine's KV cache. auto is mostly fp16.")

    def __post_init__(self) -> None:
        check_options(self)
        if self.kv_dtype == "int8" and self.device != "cpu":
            raise InputError("A SYCL device has no int8 KV cache. Leave out --kv-dtype.")

    def resolve(self) -> "Runtime":
        isa = self.isa or os.environ.get("WOQ_ISA", "").strip().lower() or "auto"
        require("WOQ_ISA", isa, one_of(ISAS))
        usable = hardware.usable_isas()
        unbuilt = hardware.unbuilt_isas()
        if isa in unbuilt:
            raise Lacking(f"This woq was built without {isa}. Install it again with a newer compiler and binutils.")
        if isa == "auto" and unbuilt and ISAS.index(unbuilt[-1]) > ISAS.index(usable[-1]):
            notice_once(f"This CPU has {unbuilt[-1]}, which woq was built without: a newer compiler would be faster.")
        if isa != "auto" and isa not in usable:
            raise Lacking(f"This CPU can't run the ISA {isa}. Choose among {', '.join(usable)}, or auto.")
        isa = _best_verified(usable if isa == "auto" else usable[: usable.index(isa) + 1])
        if self.device != "cpu":
            if (device := sycl.open_device(self.device)).kind == "cpu" and self.device == "sycl":
                notice_once(f"SYCL finds no GPU, so the device is the CPU, {device.name}. A GPU needs its driver.")
            if self.compute == "bf16" or (self.compute == "int8" and device.kind == "cpu"):
                notice_once(f"This SYCL device has no instructions for --compute {self.compute}: auto is faster.")
        elif self.compute == "bf16" and "AVX512BF16" not in hardware.features_of(isa):
            notice_once(f"woq has no bf16 instructions on {isa}, so --compute bf16 will be slower here than auto.")
        # The head takes two int8 terms, because the final norm's outlier channels swamp the rest of their int8 block.
        # In GPT-2, a single term would add a third of the KL that int4 weights cause in the whole model.
        automatic = ("int8", TWO_TERMS) if self.device == "cpu" else ("fp32", "fp32")
        compute, head_compute = automatic if self.compute == "auto" else (self.compute, self.compute)
        usual_cache = "fp32" if self.compute == "fp32" else "fp16"
        return Runtime(
            isa=isa,
            compute=compute,
            head_compute=head_compute,
            threads=self.threads or _threads_from_environment() or topology.this_machine().default_threads,
            device=self.device,
            kv_cache=usual_cache if self.kv_dtype == "auto" else self.kv_dtype,
        )


@dataclass(frozen=True)
class Runtime:
    isa: str
    compute: str
    head_compute: str
    threads: int
    device: str
    kv_cache: str  # the type of the native engine's KV cache

    def facts(self) -> dict[str, Any]:
        """Returns the settings to record beside a result."""
        facts = {name: value for name, value in vars(self).items() if name != "kv_cache"}
        return facts | ({} if self.device == "cpu" else {"device_name": sycl.open_device(self.device).name})

    def matrix(self, weight: QuantizedWeight, compute: str, beside_torch: bool = False) -> Matrix | DeviceMatrix:
        if self.device == "cpu":
            return Matrix(weight, self.isa, compute, self.team(beside_torch))
        return DeviceMatrix(weight, sycl.open_device(self.device), compute)

    def compute_for(self, role: str) -> str:
        return self.compute if role == "linear" else self.head_compute

    def team(self, beside_torch: bool = False) -> _native.ThreadTeam:
        _native.place_helpers(topology.this_machine().homes())
        return _native.ThreadTeam(self.threads, borrow_openmp=beside_torch)


def _best_verified(candidates: list[str]) -> str:
    """Returns the last ISA in `candidates` that was tested on real hardware, or that passes the self-test here."""
    proven = {isa.name for isa in _native.all_isas() if isa.run_on_hardware}
    *rest, best = candidates
    if best in proven or not (fault := selftest.disagreement(best)):
        return best
    instead = _best_verified(rest)
    notice_once(f"The {best} kernels disagree with the scalar ones on this CPU ({fault}), so woq uses {instead}.")
    return instead


def _threads_from_environment() -> int | None:
    threads = THREADS.read(os.environ.get("WOQ_THREADS", ""))
    if threads == "":
        return None
    require("WOQ_THREADS", threads, THREADS)
    return threads
