"""The same bits on every CPU, and the lock that relies on them."""

from pathlib import Path

import numpy as np
import pytest

import woqtool
from tests import faults
from tests.engines.native.test_cpu import TOKENS, native, save
from woqtool.engines.native.cpu import NativeEngine
from woqtool.gate.lock import read_lock
from woqtool.runtime.hardware import usable_isas


@pytest.mark.parametrize(("family", "bits"), [("llama", 4), ("gpt2", 3), ("qwen3", 8), ("opt", 2)])
@pytest.mark.parametrize("compute", ["auto", "int8", "fp32"])
def test_every_isa_gives_the_same_bits(tmp_path, family, bits, compute):
    path = woqtool.quantize(save(family, tmp_path / "model"), bits=bits, group_size=32 * bits, skip="*.0.*_proj").path
    engines = [native(path, isa=isa, compute=compute, threads=1 + n % 2) for n, isa in enumerate(usable_isas())]
    first, *rest = (engine.logits(engine.hidden([TOKENS], [len(TOKENS)])) for engine in engines)
    for logits in rest:
        np.testing.assert_array_equal(logits, first)


def test_a_lock_says_whether_anything_changed_and_whether_it_matters(woq, recipe, monkeypatch):
    def run(**settings):
        result = woq("run", recipe(gates=None, variants=[{"name": "ours"} | settings]), "--json")
        return result.code, result.json["variants"][0]["changed"], result.json["summary"]["why"][0]

    assert woq("run", recipe(gates=None, variants=[{"name": "ours"}]), "--update-lock").code == 0
    assert run(isa="scalar", threads=1)[:2] == (0, [])
    assert run(engine="torch")[:2] == (0, None)
    code, changed, why = run(bits=8)
    assert (code, changed) == (1, ["checkpoint"]) and "better than the locked" in why
    logits = NativeEngine.logits
    monkeypatch.setattr(NativeEngine, "logits", lambda *arguments: np.nextafter(logits(*arguments), np.float32(99)))
    faults.new_build(monkeypatch)
    assert run()[:2] == (0, ["logits"])
    assert "too little to matter" in Path("woq-report/report.md").read_text()


def test_a_range_stays_within_its_metrics(woq, recipe, passages):
    task = {"tasks": ["lambada_openai", "fidelity"], "data": f"lambada_openai={passages}", "limit": 2, "context": 16}
    assert woq("run", recipe(gates=None, eval=task, quantize={"bits": 8}), "--update-lock").code == 0
    scores = read_lock(Path("recipe.lock")).variants["default"]
    assert (scores["lambada_openai.acc"].low, scores["fidelity.top1"].high) == (0, 1)


def test_a_dangling_link_is_no_absent_lock(woq, recipe):
    Path("recipe.lock").symlink_to("elsewhere/recipe.lock")
    woq("run", recipe()).fails(2, "link to elsewhere")


def test_file_bytes_is_a_metric_and_a_bound_that_floats_miss_says_so(woq, recipe, packed):
    size = packed.stat().st_size
    gates = [
        {"metric": "file_bytes", "max": f"{size / 1000 + 0.1:.1f} kB"},
        {"metric": "file_bytes", "no_worse_than": {"bits": 4}},
    ]
    result = woq("run", recipe(matrix={"bits": [3, 4, 8]}, quantize={"group_size": "128"}, gates=gates), "--json")
    verdicts = [[check["verdict"] for check in variant["checks"]] for variant in result.json["variants"]]
    assert verdicts == [["passed", "passed"], ["passed"], ["failed", "failed"]]
    result = woq("run", recipe(gates=[{"metric": "fidelity.top1", "max": 0.01}]))
    assert "missed by the float model too" in " ".join(result.out.split()) and "these settings" not in result.out


def test_another_programs_lock_of_the_same_name_is_never_replaced(woq, recipe):
    Path("recipe.lock").write_text(text := 'version = 1\nrequires-python = ">=3.11"\n')
    woq("run", recipe(), "--update-lock").fails(2, "not a lock")
    assert Path("recipe.lock").read_text() == text
