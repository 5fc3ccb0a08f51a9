"""The GGUF types that woq writes. A new type needs a row here and a function in codecs.py."""

from woqtool.quant.gguf import codecs
from woqtool.quant.gguf.blocks import BlockType, CodebookType
from woqtool.quant.gguf.types import BF16, F16, GgufType

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
IQ2_LEVELS = (-43, -25, -8, 8, 25, 43)
IQ3_XXS_LEVELS = (-62, *range(-52, 53, 8), 62)

# The rows rise in size. Each starts with the name, the weights and bytes in a block, and the weights in a group.
# fmt: off
BLOCK_TYPES = {kind.name: kind for kind in (
    CodebookType("IQ2_XXS", 256, 66, 32, levels=IQ2_LEVELS, unit=1 / 8, has_parity=True, codec=codecs.iq2_xxs),
    CodebookType("IQ2_XS", 256, 74, 16, levels=IQ2_LEVELS, unit=1 / 8, has_parity=True, codec=codecs.iq2_xs),
    CodebookType("IQ2_S", 256, 82, 16, levels=IQ2_LEVELS, unit=1 / 8, codec=codecs.iq2_s, file_type="IQ2_M"),
    BlockType("Q2_K", 256, 84, 16, levels=range(4), multiples=(0, 15), has_floor=True, codec=codecs.q2_k,
              fallback="Q4_0"),
    CodebookType("IQ3_XXS", 256, 98, 32, levels=IQ3_XXS_LEVELS, unit=1 / 4, has_parity=True, codec=codecs.iq3_xxs),
    CodebookType("IQ3_S", 256, 110, 32, levels=range(-15, 16, 2), codec=codecs.iq3_s),
    BlockType("Q3_K", 256, 110, 16, levels=range(-4, 4), multiples=(-32, 31), codec=codecs.q3_k,
              fallback="Q4_0", file_type="Q3_K_M"),
    BlockType("IQ4_XS", 256, 136, 32, levels=IQ4_LEVELS, multiples=(-32, 31), codec=codecs.iq4_xs,
              fallback="IQ4_NL"),
    BlockType("Q4_0", 32, 18, 32, levels=range(-8, 8), codec=codecs.q4_0),
    BlockType("IQ4_NL", 32, 18, 32, levels=IQ4_LEVELS, codec=codecs.q4_0),
    BlockType("Q4_K", 256, 144, 32, levels=range(16), multiples=(0, 63), has_floor=True, codec=codecs.q4_k,
              fallback="Q5_0", file_type="Q4_K_M"),
    BlockType("Q4_1", 32, 20, 32, levels=range(16), has_floor=True, codec=codecs.q4_1),
    BlockType("Q5_0", 32, 22, 32, levels=range(-16, 16), codec=codecs.q5_0),
    BlockType("Q5_K", 256, 176, 32, levels=range(32), multiples=(0, 63), has_floor=True, codec=codecs.q5_k,
              fallback="Q5_1", file_type="Q5_K_M"),
    BlockType("Q5_1", 32, 24, 32, levels=range(32), has_floor=True, codec=codecs.q5_1),
    BlockType("Q6_K", 256, 210, 16, levels=range(-32, 32), multiples=(-128, 127), codec=codecs.q6_k,
              fallback="Q8_0"),
    BlockType("Q8_0", 32, 34, 32, levels=range(-127, 128), codec=codecs.q8_0),
)}
# fmt: on
TYPES: dict[str, GgufType] = {**BLOCK_TYPES, "F16": F16, "BF16": BF16}
# woq never rounds to MXFP4. It only keeps the blocks of a source that is stored so.
MXFP4 = GgufType("MXFP4", 32, 17, file_type="MXFP4_MOE")


def type_for_rows(name: str, k: int) -> GgufType:
    """Returns the named type if its blocks divide rows of k, and otherwise the type that llama-quantize would take."""
    candidates = (TYPES[name], TYPES[TYPES[name].fallback or name], F16)
    return next(kind for kind in candidates if k % kind.block_size == 0)
