"""Decides whether the native decoder can run a checkpoint. It loads no weight."""

from woqtool.base.errors import InputError, Unsupported
from woqtool.families.decoder import interpret
from woqtool.families.specs import DecoderConfig
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.reader import Checkpoint


def read_decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    """Raises Unsupported unless the native decoder understands every config key and every tensor."""
    if any(layer.permuted for layer in checkpoint.layers.values()):
        raise Unsupported("act-order groups")
    try:
        resolved = checkpoint.json_file(fmt.RESOLVED + "config.json")
    except InputError as error:
        raise Unsupported("a config that can't be read") from error
    if not resolved:
        raise Unsupported("a checkpoint without a resolved config")
    config = interpret(resolved)
    required = config.shapes()
    present = {*checkpoint.used_floats, *(f"{name}.weight" for name in checkpoint.layers)}
    if "text_config" in resolved:  # a multimodal model's towers aren't used for text
        present = {name for name in present if name.startswith((f"{config.root}.", "lm_head."))}
    if unexpected := present - required.keys():
        raise Unsupported(f"the tensor {min(unexpected)}")
    if missing := required.keys() - present:
        raise Unsupported(f"a model without {min(missing)}")
    return config
