"""A `ship` folder gets the file that passed, and keeps everything that the user put there."""

import shutil
from pathlib import Path

import pytest
import yaml

import woqtool
from tests.ggufs import needs_bindings
from woqtool.gate import runner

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
