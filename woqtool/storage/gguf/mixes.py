"""llama.cpp's named mixes of types. woq uses a mix only as a size budget, and picks the types by measured error."""

from woqtool.quant.gguf.table import type_for_rows
from woqtool.quant.gguf.types import GgufType

MIXES = ("Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M")


def type_in_mix(mix: str, tensor: str, k: int, depth: int, is_head: bool) -> GgufType:
    """Returns the type that llama-quantize gives a tensor in that mix. `tensor` is its name in the GGUF."""
    if is_head:
        return type_for_rows("Q6_K", k)
    *place, module, _ = tensor.split(".")
    block = int(place[1]) if place[1:] else 0
    is_value, is_down = module in ("attn_v", "attn_qkv"), module.startswith("ffn_down")
    is_favoured = not depth // 8 <= block < 7 * depth // 8 or (block - depth // 8) % 3 == 2
    name = mix[:4]
    if mix in ("Q4_K_M", "Q5_K_M") and (is_value or is_down) and is_favoured:
        name = "Q6_K"
    elif mix == "Q4_K_S" and ((is_value and block < 4) or (is_down and block < depth // 8)):
        name = "Q5_K"
    elif mix in ("Q3_K_M", "Q3_K_L") and (is_value or is_down or module == "attn_output"):
        is_early = (is_value and block < 2) or (is_down and block < depth // 16)
        name = "Q5_K" if mix == "Q3_K_L" or is_early else "Q4_K"
    return type_for_rows(name, k)
