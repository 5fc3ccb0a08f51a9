"""The table in docs/families.md, from the code's own rows: `python -m tests.family_table`."""

import transformers

from tests import families
from woqtool.families.decoder import interpret
from woqtool.families.table import FAMILIES
from woqtool.sources.assets import Assets

REAL = {
    "llama": "SmolLM2-135M, 1.7B",
    "gpt2": "GPT-2, DistilGPT2",
    "granite": "Granite 3.3 2B",
    "smollm3": "SmolLM3-3B",
}


def table():
    settings = {family: changes for family, changes, *_ in reversed(families.MODELS.values())}
    lines = ["| `model_type` | Native, on a CPU | Native, on SYCL | GGUF architecture | Real weights tested |"]
    lines.append("|---|---|---|---|---|")
    for kind, family in sorted(FAMILIES.items()):
        config = (
            families.config_of(kind, settings[kind]) if kind in settings else transformers.AutoConfig.for_model(kind)
        )
        lack = interpret(
            Assets({"config.json": config.to_json_string().encode()}, kind).resolved_config
        ).beyond_plain_attention()
        gguf = f"`{family.gguf.name}`" if family.gguf else "no"
        sycl = f"no (has {lack})" if lack else "yes"
        lines.append(f"| `{kind}` | yes | {sycl} | {gguf} | {REAL.get(kind, 'none')} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
