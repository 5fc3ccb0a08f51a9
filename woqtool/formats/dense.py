"""The `dense` export: an ordinary float model with the checkpoint's dequantized values."""

from woqtool.formats.contents import Contents, Fit


def assess(contents: Contents) -> Fit:
    return Fit(contents.float_bytes(()), runtimes=["transformers", "vLLM"])
