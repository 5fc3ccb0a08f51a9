"""How a model is run: the user's options, checked against this machine."""

import os
from dataclasses import dataclass

from woqtool import _native
from woqtool.engine import hardware
from woqtool.errors import InputError, MachineError, require_choice, require_count

COMPUTES = ("auto", "int8", "fp32")
ENGINES = ("auto", "torch")
DEVICES = ("cpu",)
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
        require_choice("--device", self.device, DEVICES)
        require_count("--context", self.context, least=2)

    def resolve(self) -> "Runtime":
        isa = self.isa or os.environ.get("WOQ_ISA", "").strip().lower() or "auto"
        require_choice("WOQ_ISA", isa, ISAS)
        usable = hardware.usable_isas()
        if isa != "auto" and isa not in usable:
            raise MachineError(f"This CPU can't run the ISA {isa}. Choose among {', '.join(usable)}, or auto.")
        automatic = self.compute == "auto"
        return Runtime(
            isa=usable[-1] if isa == "auto" else isa,
            compute="int8" if automatic else self.compute,
            # A final norm's outlier channels swamp the rest of their int8 block. In GPT-2's head that costs a
            # third as much KL as int4 weights do in the whole model.
            head_compute="fp32" if automatic else self.compute,
            threads=self.threads or _threads_from_environment() or hardware.default_threads(),
        )


@dataclass(frozen=True)
class Runtime:
    isa: str
    compute: str
    head_compute: str
    threads: int

    def compute_for(self, role: str) -> str:
        return self.compute if role == "linear" else self.head_compute

    def executor(self, beside_torch: bool = False) -> _native.Executor:
        return _native.Executor(self.threads, borrow_openmp=beside_torch)


def _threads_from_environment() -> int | None:
    text = os.environ.get("WOQ_THREADS", "").strip()
    if not text:
        return None
    if not text.isdecimal() or not 1 <= int(text) <= _native.MAX_THREADS:
        raise InputError(f"WOQ_THREADS must be a whole number from 1 to {_native.MAX_THREADS}, not {text!r}.")
    return int(text)
