import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml

import woqtool
from tests import faults, oracles, tiny
from woqtool.base import cache
from woqtool.base.files import atomic_write
from woqtool.engines.torch.engine import TorchEngine
from woqtool.gate.executors.worker import Worker
from woqtool.gate.lock import Lock, read_lock
from woqtool.gate.results import Results
from woqtool.runtime import hardware


@pytest.fixture
def work(monkeypatch):
    """The tasks that get scored, as opposed to found in the cache."""
    done, score = [], Results._score_task
    monkeypatch.setattr(Results, "_score_task", lambda self, task, *rest: done.append(task) or score(self, task, *rest))
    return done


def statuses(result):
    return {variant["name"]: variant["status"] for variant in result.json["variants"]}


def test_a_run_gives_the_scores_of_eval_and_the_promised_keys(woq, recipe, llama, packed, passages, tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    shutil.copytree(llama, folder / "model")
    shutil.copy(passages, folder / "data.jsonl")
    shutil.copy(packed, folder / "old.safetensors")
    path = recipe(
        model="model",
        matrix={"bits": [2, 4]},
        variants=[{"name": "old", "checkpoint": "old.safetensors"}],
        eval={"tasks": ["lambada_openai", "fidelity"], "limit": 12, "data": {"lambada_openai": "data.jsonl"}},
        gates=[
            {"metric": "lambada_openai.acc", "max_drop": 0.1},
            {"metric": "fidelity.kl", "no_worse_than": {"name": "old"}},
            {"metric": "fidelity.kl_p99", "where": {"bits": 4}, "min": 0},
        ],
    )
    result = woq("run", path.rename(folder / "r.yaml"), "--out", "out/deep", "--json")
    assert (result.code, statuses(result)) == (1, {"bits=2": "failed", "bits=4": "passed", "old": "passed"})
    assert json.loads((tmp_path / "out/deep/report.json").read_text()) == result.json
    two, four, old = result.json["variants"]
    direct = woqtool.evaluate(packed, ["lambada_openai", "fidelity"], data={"lambada_openai": passages}, limit=12)
    assert four["results"] == old["results"] == direct.results
    assert [(check["metric"], check["passed"]) for check in two["checks"]] == [
        ("lambada_openai.acc", True),
        ("fidelity.kl", False),
    ]
    assert two["checks"][1]["value"] > two["checks"][1]["limit"] > four["results"]["fidelity"]["kl"]
    direct.tested["lambada_openai"]["data"] = "data.jsonl"  # the recipe has a copy
    assert result.json["tested"] == four["tested"] == direct.tested
    assert all(comparison["interval"] for comparison in two["comparisons"].values())
    assert two["findings"] == [] and "no fault" in two["diagnosis"] and len(two["ranking"]) == 16
    assert two["command"] == "woq quantize model --bits 2"


def test_a_nan_fails_even_a_gate_that_anything_would_pass(woq, recipe, packed, tmp_path):
    tensors, metadata = oracles.read(packed)
    tensors["model.layers.0.mlp.up_proj.weight_scale"][0] = torch.nan
    oracles.write(tmp_path / "nan.safetensors", tensors, metadata)
    result = woq(
        "run",
        recipe(variants=[{"checkpoint": "nan.safetensors"}], gates=[{"metric": "fidelity.kl", "min": 0}]),
        "--json",
    )
    (variant,) = result.json["variants"]
    assert (result.code, variant["checks"][0]["value"]) == (1, None)
    assert [(f["layer"], f["stage"]) for f in variant["findings"]] == [("model.layers.0.mlp.up_proj", "weights")]


def test_what_this_machine_cannot_run_fails_unless_it_may_be_skipped(woq, recipe, monkeypatch):
    monkeypatch.setattr(hardware, "usable_isas", lambda: ["scalar"])
    matrix = {"isa": ["scalar", "avx2"]}
    result = woq("run", recipe(matrix=matrix), "--json")
    assert (result.code, statuses(result)) == (3, {"isa=scalar": "passed", "isa=avx2": "error"})
    result = woq("run", recipe(matrix=matrix, allow_skip=True), "--json")
    assert (result.code, statuses(result)) == (0, {"isa=scalar": "passed", "isa=avx2": "skipped"})
    assert woq("run", recipe(matrix=matrix, gates=[{"metric": "fidelity.kl", "max": 0}])).code == 1
    peer_gate = [{"metric": "fidelity.kl", "no_worse_than": {"isa": "avx2"}}, {"metric": "fidelity.kl", "max": 5}]
    assert woq("run", recipe(matrix=matrix, allow_skip=True, gates=peer_gate)).code == 3
    assert woq("run", recipe(matrix={"isa": ["avx2"]}, allow_skip=True)).code == 3  # nothing was checked
    path = recipe(matrix=matrix, allow_skip=True)
    assert woq("run", path, "--update-lock").code == 0
    locked = read_lock(path.with_suffix(".lock")).variants
    assert locked["isa=avx2"] == locked["isa=scalar"]


def test_one_variants_error_keeps_the_others_results(woq, recipe):
    result = woq("run", recipe(variants=[{"name": "bad", "skip": "nothing"}, {"name": "good"}]), "--json")
    assert (result.code, statuses(result)) == (2, {"bad": "error", "good": "passed"})
    assert "matches no" in result.json["variants"][0]["reason"]


def test_work_is_reused_until_anything_that_it_depends_on_changes(
    woq, recipe, llama, passages, tmp_path, monkeypatch, work
):
    folder = shutil.copytree(llama, tmp_path / "model")
    data = shutil.copy(passages, tmp_path / "data.jsonl")
    decoded, hidden = [], TorchEngine.hidden
    monkeypatch.setattr(TorchEngine, "hidden", lambda self, *a: decoded.append(self.label) or hidden(self, *a))

    def rerun(limit=4, **sections):
        work.clear()
        tasks = {"tasks": ["lambada_openai", "fidelity"], "limit": limit, "data": "lambada_openai=data.jsonl"}
        assert woq("run", recipe(model="model", eval=tasks, **{"matrix": {"bits": [3, 4]}} | sections)).code == 0
        return len(work)

    assert rerun() == 5
    assert decoded.count(str(folder)) == 2  # the float model, once for each task
    assert rerun() == 0
    assert rerun(gates=[{"metric": "fidelity.top1", "min": 0}]) == 0
    assert rerun(matrix={"bits": [4, 8]}) == 2
    assert rerun(matrix={"compute": ["fp32"]}) == 2
    assert rerun(limit=3) == 5
    data.write_text(data.read_text().replace("the", "a"))
    assert rerun() == 3
    tiny.build("llama", seed=1).save_pretrained(folder)
    assert rerun() == 5
    faults.new_build(monkeypatch)
    assert rerun() == 5
    for entry in (tmp_path / ".cache/entries").iterdir():
        entry.write_bytes(entry.read_bytes()[:-2] + b"00")
    assert rerun() == 5


def test_the_build_id_covers_our_python_and_our_kernels(monkeypatch):
    before, digest = cache.build_id.__wrapped__(), cache.file_digest
    for changed in ("matrix.py", "_native."):
        monkeypatch.setattr(
            cache, "file_digest", lambda p, name=changed: digest(p) + "!" * (name in p.name and p.suffix != ".pyi")
        )
        assert cache.build_id.__wrapped__() != before


def test_a_damaged_checkpoint_is_not_served_its_old_score(woq, recipe, packed, tmp_path):
    copy = shutil.copy(packed, tmp_path / "a.safetensors")
    path = recipe(variants=[{"checkpoint": "a.safetensors"}])
    assert woq("run", path).code == 0
    copy.write_bytes(packed.read_bytes()[:-1] + b"?")
    result = woq("run", path)
    assert result.code == 2 and "damaged" in result.out


def test_an_unchanged_run_imports_no_torch(woq, recipe, passages):
    path = recipe(eval={"tasks": ["lambada_openai", "fidelity"], "limit": 2, "data": {"lambada_openai": str(passages)}})
    assert woq("run", path).code == 0
    again = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "woqtool", "run", path], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in again.stderr.splitlines()}
    assert again.returncode == 0 and "pydantic" in imported and not imported & {"torch", "lm_eval"}


def test_an_interrupted_run_goes_on_where_it_stopped(woq, recipe, monkeypatch, work, tmp_path):
    assert woq("run", recipe(matrix={"bits": [8]})).code == 0
    path, score = recipe(matrix={"bits": [2, 3, 4]}), Worker.compare

    def interrupted(*arguments):
        if len(work) == 4:
            raise KeyboardInterrupt
        return score(*arguments)

    monkeypatch.setattr(Worker, "compare", interrupted)
    assert woq("run", path).code == 130
    assert not (tmp_path / "woq-report/report.json").exists()  # the earlier run's
    work.clear()
    assert (woq("run", path).code, len(work)) == (0, 1)


def test_two_runs_share_the_work(recipe, work):
    path = recipe(matrix={"bits": [3, 4]})
    with ThreadPoolExecutor(2) as runs:
        first, second = runs.map(woqtool.run_recipe, [path, path])
    assert first.passed and first.to_dict() == second.to_dict()
    assert len(work) == 2


def test_the_cache_keeps_to_its_cap_and_drops_checkpoints_before_scores(woq, recipe, tmp_path, monkeypatch, work):
    monkeypatch.setenv("WOQ_CACHE_MAX_GB", "0.0002")
    path = recipe(matrix={"bits": [2, 4, 8]})
    assert woq("run", path).code == woq("run", path).code == 0
    assert sum(entry.stat().st_size for entry in (tmp_path / ".cache/entries").iterdir()) <= 200_000
    assert len(work) == 3


def test_an_entry_in_use_outlasts_any_trim(monkeypatch):
    monkeypatch.setenv("WOQ_CACHE_MAX_GB", "0")
    store = cache.Cache()
    with store.pinned("key", ".npy") as path:
        with store.pinned("key", ".npy"), atomic_write(path) as file:
            file.write(b"data")
            cache.Cache().trim()
        cache.Cache().trim()
        assert path.exists()
    store.trim()
    assert not path.exists()


def test_chat_in_a_recipe_scores_as_in_eval(woq, recipe, packed, passages):
    task = {"tasks": "lambada_openai", "data": str(passages), "chat": True}
    gates = [{"metric": "lambada_openai.acc", "min": 0}]
    (variant,) = woq("run", recipe(eval=task, variants=[{"checkpoint": str(packed)}], gates=gates), "--json").json[
        "variants"
    ]
    assert variant["results"] == woqtool.evaluate(packed, "lambada_openai", data=passages, chat=True).results


def test_a_rolling_task_scores_as_in_eval(woq, recipe, packed, tmp_path):
    (tmp_path / "wiki.txt").write_text(" = A = \n" + " ".join(tiny.sentences(4)))
    section = {"tasks": ["wikitext"], "data": "wiki.txt", "context": 64}
    gates = [{"metric": "wikitext.bits_per_byte", "min": 0}]
    result = woq("run", recipe(eval=section, variants=[{"checkpoint": str(packed)}], gates=gates), "--json")
    assert (
        result.json["variants"][0]["results"]
        == woqtool.evaluate(packed, "wikitext", data="wiki.txt", context=64).results
    )


def test_a_lock_is_small_and_fails_drift_in_either_direction(woq, recipe, tmp_path):
    path = recipe(gates=None, variants=[{"name": "ours"}])
    woq("run", path).fails(2, "--update-lock")
    assert woq("run", path, "--update-lock").code == 0
    text = (tmp_path / "recipe.lock").read_text()
    assert len(text.splitlines()) < 12
    entry = yaml.safe_load(text)["variants"]["ours"]["fidelity.kl"]
    assert 0.85 * entry["value"] < entry["low"] < entry["value"] < entry["high"] < 1.15 * entry["value"]
    assert woq("run", path).code == 0
    for bits in (3, 8):
        assert woq("run", recipe(gates=None, variants=[{"name": "ours", "bits": bits}])).code == 1
    failing = recipe(gates=[{"metric": "fidelity.kl", "max": 0}])
    assert woq("run", failing, "--update-lock").code == 1
    assert (tmp_path / "recipe.lock").read_text() == text


def test_a_lock_for_something_else_is_an_error(woq, recipe, tmp_path, work):
    assert woq("run", recipe(), "--update-lock").code == 0
    work.clear()
    woq("run", recipe(eval={"tasks": "fidelity", "limit": 5, "context": 64})).fails(2, "other data", "--update-lock")
    woq("run", recipe(model=str(tiny.save("llama", tmp_path / "other", seed=1)))).fails(2, "another source")
    woq("run", recipe(matrix={"bits": [3]})).fails(2, "without the variant bits=3")
    (tmp_path / "recipe.lock").write_text("<<<<<<< HEAD\nversion: 1\n")
    woq("run", recipe()).fails(2, "recipe.lock:", "--update-lock")
    assert work == []


def test_a_lock_that_lost_a_score_is_no_pass(woq, recipe, tmp_path):
    path = recipe(gates=None)
    assert woq("run", path, "--update-lock").code == 0
    lock = tmp_path / "recipe.lock"
    lock.write_text("".join(line for line in lock.read_text().splitlines(keepends=True) if "top1" not in line))
    result = woq("run", path)
    assert result.code == 2 and "lacks fidelity.top1" in result.out


def test_a_fault_is_never_locked_in(woq, recipe, tmp_path, monkeypatch):
    faults.break_kernel(monkeypatch, faults.zeros_ignored, lambda isa, compute: compute == "int8")
    assert woq("run", recipe(gates=None), "--update-lock").code == 1
    assert not (tmp_path / "recipe.lock").exists()


def test_digests_and_names_that_look_like_numbers_survive_the_lock(tmp_path):
    lock = Lock(version=1, source="1234", data={"fidelity": "9855657e09877041"}, variants={"1e3": {}, "no": {}})
    lock.write(tmp_path / "a.lock")
    assert read_lock(tmp_path / "a.lock") == lock


def test_an_error_in_the_recipe_leaves_no_old_report(woq, recipe, tmp_path):
    assert woq("run", recipe()).code == 0
    assert woq("run", recipe(modle="x")).code == 2
    assert not list((tmp_path / "woq-report").iterdir())
