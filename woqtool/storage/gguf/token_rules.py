"""The rules that llama.cpp applies to a vocabulary on its own, from its tokens' texts and from the model's name.

No key states these rules or turns them off. The audit asks the installed llama.cpp what it really does. These tables
serve the writer and the torch engine, which work without llama.cpp.
"""

import re
from collections.abc import Collection, Container

# Every llama.cpp of recent years ends an answer at these tokens.
LONG_KNOWN_STOPS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<end_of_turn>")
# A recent llama.cpp ends an answer at all of these tokens.
STOPS = (
    *LONG_KNOWN_STOPS,
    *("<|eot|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "</s>", "<EOT>", "_<EOT>", "[EOT]"),
    *("[EOS]", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "[e~[", "<|ifm|im_end|>"),
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
)
# By NAME, the fill-in-the-middle tokens that llama.cpp looks for when the key NAME_token_id is absent.
INFILL_TOKENS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",  # noqa: RUF001
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",  # noqa: RUF001
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",  # noqa: RUF001
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
# llama.cpp ends an answer at the token in the key NAME_token_id, for each of these names.
STOP_KEYS = ("eos", "eom", "eot", "fim_pad", "fim_rep", "fim_sep")
# The marks of gpt-oss's channels, which llama.cpp prints whatever their type.
ALWAYS_PRINTED = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")
# Gemma 4's marks of reasoning and tool calls. They are special, yet llama-server must see them to parse an answer.
REPLY_MARKS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
# Added tokens that no answer should hold, although their tokenizers don't call them special.
PLACEHOLDER = re.compile(r"<unused\d*>|<pad>|<mask>|<2mass>|\[@BOS@\]")

# If general.name matches this, every added token but PHI3_KEEPS_SPACE swallows the white space after it, and a
# vocabulary without all of PHI3_NEEDS fails to load.
PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE | re.ASCII)
PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")
PHI3_NEEDS = (*PHI3_KEEPS_SPACE, "</s>")
# If general.name matches this, the token [MASK] swallows the white space before it.
MODERN_BERT_NAME = re.compile(r"(modern)-(bert)", re.IGNORECASE | re.ASCII)


def false_stops(stops: Container[str]) -> list[str]:
    """Returns the STOPS at which llama.cpp doesn't stop after all, because the other stop tokens show that they mean
    something else: `<|end|>` closes a channel in gpt-oss, and `</s>` is an HTML tag in Gemma 4."""
    has_channels = ("<|call|>" in stops or "<|calls|>" in stops) and ("<|return|>" in stops or "<|flush|>" in stops)
    return [*(["<|end|>"] if has_channels else []), *(["</s>"] if "<|tool_response>" in stops else [])]


def name_for(name: str, strips: Collection[str], keeps: Collection[str], tokens: Container[str]) -> str:
    """Returns a `general.name` that reads like `name`, and that selects the rules which fit the tokenizer best.

    `strips` are the added tokens that swallow the white space after them, and `keeps` are the others.
    """
    wrongly_stripped = [token for token in keeps if token not in PHI3_KEEPS_SPACE]
    is_phi3 = len(strips) > len(wrongly_stripped) and all(token in tokens for token in PHI3_NEEDS)
    name = MODERN_BERT_NAME.sub(r"\1 \2", name)
    if not is_phi3:
        return PHI3_NAME.sub(r"\1 \2", name)
    return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"
