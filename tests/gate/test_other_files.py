"""GGUFs and other programs' folders in a recipe."""

from pathlib import Path

import woqtool
from tests import ggufs, tiny

pytestmark = ggufs.needs_bindings


def test_files_of_every_kind_are_gated_and_locked_together(woq, recipe, wide, ours):
    woqtool.export(woqtool.quantize(wide, bits=8, scheme="sym").path, "folder", format="compressed-tensors")
    variants = [
        {"name": "made", "gguf_type": "Q6_K"},
        {"name": "theirs", "checkpoint": ggufs.rewrite(ours, "theirs.gguf")},
        {"name": "folder", "checkpoint": "folder"},
        {"name": "own", "bits": 3},
    ]
    gate = {"metric": "fidelity.kl", "where": {"name": ["made", "folder"]}, "no_worse_than": {"name": "theirs"}}
    path = recipe(model=str(wide), quantize={"group_size": 64}, variants=variants, gates=[gate])
    result = woq("run", path, "--update-lock", "--json")
    assert result.code == 0, result.json["summary"]
    engines = [variant["runtime"]["engine"] for variant in result.json["variants"]]
    assert engines == ["llama.cpp", "llama.cpp", "transformers", "native"]
    assert all(x["audited"] and x["layer_errors"] and x["runtime"]["engine_version"] for x in result.json["variants"])
    assert result.json["variants"][0]["command"].endswith("--gguf-type Q6_K")
    assert "llama-cpp-python" in Path("woq-report/report.md").read_text() and woq("run", path).code == 0
    ggufs.rewrite(ours, "theirs.gguf", keys={"llama.rope.freq_base": 10.0})
    theirs = woq("run", path, "--json").json["variants"][1]
    assert [x["stage"] for x in theirs["findings"]] == ["config"] and theirs["changed"] == ["checkpoint"]


def test_a_file_that_cannot_be_audited_does_not_pass(woq, recipe, wide, ours, tmp_path):
    source = tiny.save("llama", tmp_path / "model", hidden_size=256, intermediate_size=256, hidden_act="gelu")
    result = woq("run", recipe(model=str(source), variants=[{"checkpoint": ggufs.rewrite(ours, "a.gguf")}]))
    assert result.code == 1 and "Can't tell" in result.out and "hidden_act" in result.out
