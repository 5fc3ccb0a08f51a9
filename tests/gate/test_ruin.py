"""A ruined file never ships unless a gate allows its loss, and nothing ships unless something holds its accuracy."""

import shutil
from pathlib import Path

import junitparser
import numpy as np
import pytest

import woqtool
from tests import tiny
from woqtool.evaluation.scores import Metric, Samples, TaskScores
from woqtool.gate.lock import read_lock
from woqtool.gate.ruin import find_ruin

KL = "fidelity.kl"
BAD, TWIN, GOOD = ({"name": "bad", "bits": 2}, {"name": "twin", "bits": 2}, {"name": "good", "bits": 8})
LIKE_TWIN = {"metric": KL, "where": {"name": "bad"}, "no_worse_than": {"name": "twin"}}


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """A model that 2 bits ruin, and that 8 bits don't."""
    return tiny.save("llama", tmp_path_factory.mktemp("fragile") / "model", initializer_range=0.5)


@pytest.fixture
def run(woq, recipe, fragile, monkeypatch):
    monkeypatch.setenv("WOQ_CACHE_DIR", str(fragile.parent / "cache"))  # the tests differ only in their gates
    return lambda *flags, **sections: woq("run", recipe(model=str(fragile), **sections), "--json", *flags)


def ruined(result):
    return [x["name"] for x in result.json["variants"] if any(check["rule"] == "ruin" for check in x["checks"])]


@pytest.mark.parametrize(
    ("variants", "gates", "names"),
    [
        ([BAD], None, ["bad"]),
        ([BAD], [{"metric": "file_bytes", "max": "1GB"}], ["bad"]),
        ([BAD], [{"metric": KL, "min": 0}, {"metric": "fidelity.top1", "max": 1}], ["bad"]),
        ([BAD, GOOD], [{"metric": KL, "where": {"name": "good"}, "max": 99}], ["bad"]),
        ([BAD, GOOD], [{"metric": KL, "no_worse_than": {"name": "bad"}}], ["bad"]),
        ([BAD, TWIN], [LIKE_TWIN], ["bad", "twin"]),
        ([BAD, TWIN], [LIKE_TWIN, {"metric": KL, "no_worse_than": {"name": "bad"}}], ["bad", "twin"]),
    ],
)
def test_gates_that_do_not_allow_ruin(run, variants, gates, names):
    result = run("--update-lock", variants=variants, gates=gates, undecided="warn")
    assert (result.code, result.json["summary"]["decision"], ruined(result)) == (1, "Don't ship", names)
    assert "ruinous" in result.json["summary"]["why"][0] and not Path("recipe.lock").exists()


@pytest.mark.parametrize(
    ("variants", "gates"),
    [
        ([BAD], [{"metric": KL, "max": 99}]),
        ([BAD], [{"metric": KL, "max_drop": 99}]),
        ([BAD], [{"metric": "fidelity.top1", "min": 0}]),
        ([BAD, TWIN], [LIKE_TWIN, {"metric": KL, "where": {"name": "twin"}, "max": 99}]),
    ],
)
def test_gates_that_allow_ruin_and_are_said_to(run, variants, gates):
    result = run(variants=variants, gates=gates)
    assert (result.code, result.json["summary"]["decision"]) == (0, "Ship")
    assert any("bad is ruinous" in line for line in result.json["summary"]["why"])
    assert result.json["variants"][0]["allowed_ruin"][KL] > 1.5


def test_a_lock_or_a_ruined_baseline_does_not_allow_ruin(run, fragile):
    assert run("--update-lock", variants=[BAD], gates=[{"metric": KL, "max": 99}]).code == 0
    result = run(variants=[BAD], gates=None)
    assert (result.code, ruined(result)) == (1, ["bad"]) and "--update-lock" not in result.json["summary"]["next"]
    Path("recipe.lock").unlink()
    section = {"tasks": "fidelity", "limit": 6, "context": 64, "baseline": str(woqtool.quantize(fragile, bits=2).path)}
    assert ruined(run(variants=[BAD], eval=section, gates=[{"metric": KL, "max_ratio": 1.1}])) == ["bad"]


def test_ruin_is_found_where_the_recipes_task_cannot_show_it(run, passages):
    section = {"tasks": "lambada_openai", "data": str(passages), "limit": 2}
    result = run("--update-lock", variants=[BAD, GOOD], eval=section, gates=None)
    assert {x["results"]["lambada_openai"]["acc"] for x in result.json["variants"]} == {0}
    assert (result.code, ruined(result)) == (1, ["bad"])


def test_a_gate_that_allows_anything_does_not_hide_ruin(run, passages):
    section = {"tasks": "lambada_openai", "data": str(passages), "limit": 2}
    result = run(variants=[BAD], eval=section, gates=[{"metric": "lambada_openai.acc", "min": 0}])
    assert result.code == 0 and any("ruinous" in reason for reason in result.json["summary"]["why"])


def test_a_gate_on_a_sound_task_does_not_allow_the_ruin_of_another(woq, run, fragile):
    other = shutil.copytree(fragile, "other")
    Path(other, "chat_template.jinja").write_text("{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}")
    woqtool.export(woqtool.quantize(other, bits=8, scheme="sym").path, "folder", format="compressed-tensors")
    sections = {
        "variants": [{"name": "bad", "checkpoint": str(woqtool.import_checkpoint("folder", "imported").path)}],
        "eval": {"tasks": ["fidelity", "chat_fidelity"], "limit": 2, "context": 16},
    }
    (variant,) = run(**sections).json["variants"]
    assert [(check["metric"], check["rule"], check["passed"]) for check in variant["checks"]] == [
        ("chat_fidelity.kl", "ruin", False),
        (KL, "max", True),
    ]


@pytest.mark.parametrize(
    ("ours", "theirs", "form", "is_ruin"),
    [
        ([1] * 10 + [0] * 90, [1] * 40 + [0] * 60, "accuracy", True),
        ([1] * 25 + [0] * 75, [1] * 40 + [0] * 60, "accuracy", False),
        ([0] * 10, [1] + [0] * 9, "accuracy", False),  # one answer may flip by chance
        ([6, 7, 8], [3, 4.1, 5], "perplexity", True),
        ([4, 5, 6], [3, 4.1, 5], "perplexity", False),
    ],
)
def test_ruin_in_a_task_of_lm_eval(ours, theirs, form, is_ruin):
    def scores(values):
        samples = Samples(np.array(values, float), np.ones(len(values)), exponential=form == "perplexity")
        return {"task": TaskScores(len(values), {form: Metric.of(samples, form == "accuracy")})}

    assert [ruin.metric for ruin in find_ruin(scores(ours), scores(theirs))] == [f"task.{form}"] * is_ruin


@pytest.mark.parametrize("gate", [{"metric": "file_bytes", "max": "1GB"}, {"metric": KL, "min": 0}])
def test_with_nothing_that_holds_accuracy_it_cannot_tell(run, gate):
    result = run(variants=[GOOD], gates=[gate])
    assert (result.code, result.json["passed"], result.json["summary"]["decision"]) == (1, False, "Can't tell")
    assert junitparser.JUnitXml.fromfile("woq-report/report.xml").failures == 1


def test_a_first_lock_is_written_and_only_then_holds_the_file(run):
    first = run("--update-lock", variants=[GOOD], gates=None)
    assert (first.code, first.json["summary"]["decision"]) == (0, "Can't tell")
    assert "✅" not in Path("woq-report/report.md").read_text().partition("\n")[0]
    assert KL in read_lock(Path("recipe.lock")).variants["good"]
    second = run(variants=[GOOD], gates=None)
    assert (second.code, second.json["summary"]["decision"]) == (0, "Ship")
