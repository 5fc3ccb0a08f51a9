"""The keys of a GGUF that may change its output, and that no stage of the audit understands."""

import re

from woqtool.storage.checkpoint.format import METADATA_KEY
from woqtool.storage.gguf import sampling
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.vocabulary import PREFIX, TEMPLATE

# The `tokenizer` and `config` stages judge these keys, and every NAME_token_id.
JUDGED = """model pre tokens token_type scores merges add_bos_token add_eos_token add_space_prefix
    metaspace.prepend_scheme suppress_tokens eos_token_ids"""
# These keys never affect an answer, or apply only to kinds of tokenizer that the audit doesn't cover anyway.
IDLE = """token_type_count add_sep_token add_padding_token add_unknown_token add_mask_token clean_spaces
    remove_extra_whitespaces precompiled_charsmap normalizer.nfc normalizer.lowercase normalizer.strip_accents"""
TOKEN_ID = r"(bos|eos|eot|eom|unknown|seperator|padding|cls|mask|prefix|suffix|middle|fim_(pre|suf|mid|pad|rep|sep))"
UNDERSTOOD = re.compile(
    "|".join(
        [
            re.escape(METADATA_KEY),
            r"(split|quantize)\..*",
            r"general\.(?!sampling\.|tensor_extra\.).*",  # These keys only describe the model.
            *(re.escape(sampling.PREFIX + name) for name in sampling.SETTINGS),
            *(re.escape(PREFIX + name) for name in (JUDGED + " " + IDLE).split()),
            rf"{re.escape(PREFIX)}{TOKEN_ID}_token_id",
            rf"{re.escape(TEMPLATE)}(s|\..*)?|tokenizer\.huggingface\.json",
        ]
    )
)
READ_BY_LLAMA_CPP = ("general.", "tokenizer.", "prism.", "adapter.", "xielu.", "lilicorr.")
# Publishers add text keys of their own that say who made a file, and when.
PROVENANCE = re.compile(r"quantiz|convert|author|publish|licen[cs]e|version|commit|date|url|note|comment|descri|_by$")


def unknown_keys(file: GgufFile) -> list[str]:
    """Returns the keys that no stage understands. The architecture's keys are left to the `config` stage."""

    def is_provenance(key: str) -> bool:
        return type(file.keys[key]) is str and not key.startswith(READ_BY_LLAMA_CPP) and bool(PROVENANCE.search(key))

    others = (key for key in file.keys if not key.startswith(f"{file.architecture}."))
    return [key for key in others if not UNDERSTOOD.fullmatch(key) and not is_provenance(key)]
