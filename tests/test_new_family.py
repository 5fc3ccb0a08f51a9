"""A family without new arithmetic is one row. The oracles are transformers and the gguf package."""

import gguf
import torch

import woqtool
from tests import oracles, tiny
from woqtool.families.row import SILU, Architecture, Biases
from woqtool.families.table import FAMILIES, LLAMA
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.opening import open_target

TOKENS = list(range(5, 45))


def test_one_row_gives_a_family_the_native_engine_and_a_gguf(monkeypatch, tmp_path):
    row = LLAMA.derive(
        biases=Biases(qkv="attention_bias", attention_out="attention_out_bias", mlp="mlp_bias"),
        also_known=("residual_dropout",),
        gguf=Architecture("seed_oss", fixed={**SILU, "attention_out_bias": (False,), "mlp_bias": (False,)}),
    )
    monkeypatch.setitem(FAMILIES, "seed_oss", row)
    folder = tiny.save("seed_oss", tmp_path / "model", head_dim=32)
    checkpoint = woqtool.quantize(folder).path
    woqtool.export(checkpoint, exported := tmp_path / "out.gguf", format="gguf")

    fields = gguf.GGUFReader(exported).fields
    sizes = {"block_count": 2, "feed_forward_length": 160, "attention.head_count_kv": 2, "attention.key_length": 32}
    assert {key: fields[f"seed_oss.{key}"].contents() for key in sizes} == sizes
    expected = oracles.dequantized_model(folder, checkpoint)(torch.tensor([TOKENS])).logits[0]
    for path, options in ((checkpoint, {"engine": "native", "compute": "fp32"}), (exported, {"engine": "torch"})):
        engine = open_target(path).load(RuntimeOptions(**options))
        assert oracles.relative_error(engine.logits(engine.hidden([TOKENS], [len(TOKENS)])), expected) < 2e-4
