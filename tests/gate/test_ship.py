"""A `ship` folder gets the file that passed, and keeps everything that the user put there."""

import hashlib
import html
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

import woqtool
from tests import ggufs
from tests.ggufs import needs_bindings
from woqtool.gate import runner
from woqtool.pipeline import calibrate

RECIPE = {
    "model": "./wide",
    "variants": [{"gguf_type": "Q5_K", "ship": "out"}],
    "eval": {"tasks": ["fidelity"], "limit": 2, "context": 64},
    "gates": [{"metric": "fidelity.kl", "max": 0.05}],
}


def write_recipe(path="r.yaml", **changes):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(yaml.safe_dump(RECIPE | changes))
    return path


def contents(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@needs_bindings
def test_a_folder_gets_only_what_passed_and_loses_nothing(woq, wide, monkeypatch):
    shutil.copytree(wide, "wide")
    assert woq("run", write_recipe(gates=[{"metric": "fidelity.kl", "max": 0}])).code == 1
    assert not Path("out").exists()
    Path("out/.git").mkdir(parents=True)
    for name in (".git/HEAD", ".gitattributes", "other.gguf", "wide-00002-of-00002.gguf"):
        Path("out", name).write_text("mine")
    mine = contents()
    result = woq("run", write_recipe(), "--json")
    assert (result.code, result.json["summary"]["next"]) == (0, "llama-server -m out/wide.gguf")
    assert Path("out/wide.gguf").read_bytes() == woqtool.quantize(wide, gguf_type="Q5_K").path.read_bytes()
    card = Path("out/README.md").read_text()
    assert all(phrase in card for phrase in ("llama-server -m wide.gguf", "ollama create", "passed the gate"))
    assert "FROM ./wide.gguf\n" in Path("out/Modelfile").read_text()

    # A checkout in another place is the same recipe.
    for name in ("out", "wide"):
        shutil.copytree(name, Path("clone", name))
    assert woq("run", write_recipe("clone/r.yaml")).code == 0
    assert mine.items() <= contents().items() and Path("clone/out/other.gguf").read_text() == "mine"

    monkeypatch.setattr(runner, "Results", lambda *_: pytest.fail("A conflict must be told before the work."))
    shutil.copytree(wide, "another")
    before = contents()
    woq("run", write_recipe("second.yaml")).fails(2, "another recipe or model", "r.yaml")
    woq("run", write_recipe(model="./another")).fails(2, "another recipe or model", "wide")
    for name in ("README.md", "Modelfile", "wide.gguf"):
        (path := Path("out", name)).write_bytes(before[path] + b"mine")
        woq("run", write_recipe()).fails(2, name, "has changed")
        assert contents() == before | {path: before[path] + b"mine"}
        path.write_bytes(before[path])
    woq("run", write_recipe(variants=[{"ship": "other"}])).fails(2, "gguf_type")


@needs_bindings
def test_a_ladder_ships_with_one_card_and_no_reference_blocks_it(woq, wide, ours, monkeypatch):
    shutil.copytree(wide, "wide")
    ggufs.rewrite(ours, "theirs.gguf", tensors={"output_norm.weight": lambda values: 0 * values})
    runs, write = [], calibrate.write_calibrated
    monkeypatch.setattr(calibrate, "write_calibrated", lambda *given: runs.append(len(given[1])) or write(*given))
    ladder = {
        "quantize": {"method": "quick"},
        "matrix": {"gguf_type": ["Q8_0", "Q5_K"]},
        "variants": [{"name": "<b>theirs", "checkpoint": "theirs.gguf", "reference": True}],
        "ship": {"folder": "out", "name": "My Tune", "license": "mit"},
    }
    result = woq("run", write_recipe(**ladder), "--json", "--update-lock")
    assert (result.code, runs) == (0, [2]) and "theirs" not in Path("r.lock").read_text()
    assert [variant["status"] for variant in result.json["variants"]] == ["passed", "passed", "reference"]
    assert result.json["variants"][2]["findings"] and "<failure" not in Path("woq-report/report.xml").read_text()
    card, names = html.unescape(Path("out/README.md").read_text()), ["My-Tune-Q5_K.gguf", "My-Tune-Q8_0.gguf"]
    sums = [f"{hashlib.sha256(Path('out', name).read_bytes()).hexdigest()}  {name}" for name in names]
    assert Path("out/SHA256SUMS").read_text().splitlines() == sums and all(line in card for line in sums)
    assert yaml.safe_load(card.split("---")[1])["license"] == "mit" and "theirs (its audit found faults)" in card
    assert "<b>" not in Path("out/README.md").read_text() and "KV cache for" in card
    assert f"FROM ./{names[0]}\n" in Path("out/Modelfile.Q5_K").read_text()
    labels = {node.text for node in ElementTree.parse("out/size-against-kl.svg").iter()}
    assert {"Q5_K", "Q8_0", "<b>theirs"} <= labels

    before, strict = contents(), [*RECIPE["gates"], {"metric": "fidelity.kl", "max": 0, "where": {"gguf_type": "Q5_K"}}]
    assert woq("run", write_recipe(**ladder, gates=strict)).code == 1
    assert contents() == before
    monkeypatch.setattr(runner, "Results", lambda *_: pytest.fail("A conflict must be told before the work."))
    twice = {"gguf_type": ["Q8_0"], "method": ["rtn", "quick"]}
    woq("run", write_recipe("b.yaml", **ladder | {"matrix": twice, "ship": "other"})).fails(2, "Two variants", "Q8_0")
    woq("run", write_recipe("b.yaml", variants=ladder["variants"])).fails(2, "every variant is a reference")
    woq("run", write_recipe("b.yaml", variants=[{"reference": True}])).fails(2, "`checkpoint`")
    woq("run", write_recipe("b.yaml", variants=[{"bits": 8}], ship="other")).fails(2, "gguf_type")
    woq("run", write_recipe("b.yaml", **ladder | {"quantize": {"license": "gpl-3.0"}})).fails(2, "gpl-3.0")
    woq("run", write_recipe("b.yaml", ship="out/within")).fails(2, "share this folder")


@needs_bindings
def test_a_broken_reference_is_no_yardstick_and_a_lost_one_blocks_nothing(woq, wide, ours):
    ggufs.rewrite(ours, "theirs.gguf", tensors={"output_norm.weight": lambda values: 0 * values})
    references = [{"name": name, "checkpoint": f"{name}.gguf", "reference": True} for name in ("theirs", "absent")]
    gates = [{"metric": "fidelity.kl", "no_worse_than": {"name": "theirs"}}]
    recipe = write_recipe(model=str(wide), variants=[{"checkpoint": str(ours)}, *references], gates=gates, ship="out")
    result = woq("run", recipe, "--json")
    assert result.code == 1 and "no yardstick" in result.json["variants"][0]["checks"][0]["note"]
    assert "absent is left out" in result.err and not Path("out").exists()
