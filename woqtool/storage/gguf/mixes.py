"""llama.cpp's named mixes of types. woq uses a mix only as a size budget, and picks the types by measured error."""

from woqtool.families.row import Settings
from woqtool.quant.gguf.table import TYPES, type_for_rows
from woqtool.quant.gguf.types import GgufType

# Each of the small mixes, with the type of most of its tensors.
SMALL_MIXES = {
    "IQ2_XXS": "IQ2_XXS",
    "IQ2_XS": "IQ2_XS",
    "IQ2_S": "IQ2_XS",
    "IQ2_M": "IQ2_S",
    "Q2_K_S": "Q2_K",
    "IQ3_XXS": "IQ3_XXS",
    "IQ3_XS": "IQ3_S",
    "IQ3_S": "IQ3_S",
    "IQ3_M": "IQ3_S",
}
MIXES = (*SMALL_MIXES, "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M")
PURE_TYPES = tuple(name for name in TYPES if name not in MIXES)  # A name that is both stands for the mix.
# The modules that have another type throughout a small mix.
EXCEPTIONS = {
    "IQ2_XXS": dict.fromkeys(("token_embd", "attn_v"), "Q2_K"),
    "IQ2_XS": dict.fromkeys(("token_embd", "attn_v"), "Q2_K"),
    "IQ2_S": dict.fromkeys(("token_embd", "attn_v", "attn_output"), "IQ3_S"),
    "IQ2_M": dict.fromkeys(("token_embd", "attn_v", "attn_output"), "IQ3_S"),
    "IQ3_XXS": {"token_embd": "IQ3_S", "attn_output": "IQ3_S", "attn_q": "IQ2_S", "attn_k": "IQ2_S"},
    "IQ3_XS": dict.fromkeys(("attn_q", "attn_k"), "IQ3_XXS"),
    "IQ3_M": dict.fromkeys(("attn_v", "attn_output"), "Q4_K"),
}
# The type of ffn_down in the first eighth of the blocks.
EARLY_DOWN = {
    "IQ2_XXS": "Q2_K",
    "IQ2_XS": "Q2_K",
    "IQ2_S": "IQ3_S",
    "IQ2_M": "IQ3_S",
    "Q2_K_S": "Q4_K",
    "IQ3_M": "Q4_K",
}


def type_in_mix(mix: str, tensor: str, k: int, settings: Settings, is_head: bool) -> GgufType:
    """Returns the type that llama-quantize gives a tensor in that mix, if it has an importance matrix. `tensor` is its
    name in the GGUF, and `settings` are the architecture's keys."""
    if is_head:
        is_narrower = mix.startswith(("IQ2", "IQ3_XXS")) and k % TYPES["Q5_K"].block_size == 0
        return type_for_rows("Q5_K" if is_narrower else "Q6_K", k)
    *place, module, _ = tensor.split(".")
    block = int(place[1]) if place[1:] else 0
    if mix in SMALL_MIXES:
        return type_for_rows(_type_in_small_mix(mix, module.replace("attn_qkv", "attn_v"), block, settings), k)
    depth = settings["block_count"]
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


def _type_in_small_mix(mix: str, module: str, block: int, settings: Settings) -> str:
    depth, heads, kv_heads = (
        settings[key] for key in ("block_count", "attention.head_count", "attention.head_count_kv")
    )
    shares_values = heads >= 4 * (kv_heads[0] if isinstance(kv_heads, list) else kv_heads)
    if module == "attn_v" and (shares_values or (mix.startswith("IQ2") and settings.get("expert_count", 0) >= 4)):
        return "Q4_K"
    if module.startswith("ffn_down") and block < depth // 8 and mix in EARLY_DOWN:
        return EARLY_DOWN[mix]
    if mix == "IQ3_XS" and module.startswith(("ffn_gate", "ffn_up")) and depth // 8 <= block < 7 * depth // 8:
        return "IQ3_XXS"
    return EXCEPTIONS.get(mix, {}).get(module, SMALL_MIXES[mix])
