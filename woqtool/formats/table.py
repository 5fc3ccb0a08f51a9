"""Every format that woq writes, and what each would make of a checkpoint."""

from collections.abc import Callable
from typing import Any

from woqtool.formats import awq, compressed_tensors, gptq
from woqtool.formats.fit import Fit
from woqtool.formats.gguf import fit as gguf_fit
from woqtool.formats.packing import Packing
from woqtool.storage.checkpoint.contents import Contents

# The formats that are a folder for transformers, with their writers.
FOLDERS: dict[str, Callable[[Contents], Packing | None]] = {
    "compressed-tensors": compressed_tensors.Writer,
    "gptq": gptq.Writer,
    "awq": awq.Writer,
    "dense": lambda _: None,  # an ordinary float model, with the dequantized values
}
FORMATS: dict[str, Callable[[Contents], Fit]] = {
    "compressed-tensors": compressed_tensors.assess,
    "gguf": gguf_fit.assess,
    "gptq": gptq.assess,
    "awq": awq.assess,
    "dense": lambda contents: Fit(contents.float_bytes(()), runtimes=["transformers", "vLLM"]),
}


def assess_all(contents: Contents | None) -> dict[str, dict[str, Any]]:
    return {name: assess(contents).summary() for name, assess in FORMATS.items()} if contents else {}
