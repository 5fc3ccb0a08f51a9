"""The `dense` export: an ordinary float model with the checkpoint's dequantized values."""

from woqtool.formats.fit import Fit
from woqtool.storage.checkpoint.contents import Contents


def assess(contents: Contents) -> Fit:
    return Fit(contents.float_bytes(()), runtimes=["transformers", "vLLM"])
