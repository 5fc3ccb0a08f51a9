"""Passed, failed or undecided, and how often each is wrong."""

import json
from pathlib import Path

import junitparser
import numpy as np
import pytest

from tests import tiny
from woqtool.evaluation.scores import Metric, Samples
from woqtool.gate import sampling
from woqtool.gate.checks import decide
from woqtool.gate.recipe import Rule

MARGIN = 0.05
RUNS = 600


def metric(values, higher_is_better=False, exponential=False):
    return Metric.of(Samples(np.array(values, float), np.ones(len(values)), exponential), higher_is_better)


def check(kind, amount, ours, theirs, confidence=0.95):
    passages = len(ours.samples.totals)
    return decide(Rule("a", "task.metric", kind, amount, None, ()), ours, theirs, "b", passages, confidence)


@pytest.mark.parametrize(
    ("kind", "amount", "values", "higher_is_better", "verdict"),
    [
        ("max", 2.1, (2, 2.2), False, "passed"),
        ("max", 2.05, (0, 4.2), False, "failed"),  # the measured value decides, however wide the interval
        ("min", 2.2, (2, 2.2), True, "failed"),
        ("max_drop", 0.5, (1.5, 1.6), True, "passed"),
        ("max_drop", 0.4, (1.5, 1.501), True, "failed"),
        ("max_drop", 0.4, (1.5, 1.6), True, "undecided"),
        ("max_drop", 0.4, (2.5, 2.501), False, "failed"),  # a drop is a loss, whichever way that is
        ("max_ratio", 1.2, (2.3, 2.4), False, "passed"),
        ("max_ratio", 1.1, (2.3, 2.301), False, "failed"),
        ("max_ratio", 1.1, (1.7, 1.701), True, "failed"),
        ("no_worse_than", 0, (2, 2), False, "passed"),
        ("no_worse_than", 0.02, (2.03, 2.03), False, "passed"),
        ("no_worse_than", 0.02, (2.1, 2.101), False, "failed"),
        ("no_worse_than", 0.02, (1.9, 1.901), True, "failed"),
        ("no_worse_than", 0.02, (1.9, 2.9), False, "undecided"),
        *(
            (kind, 1e9 * sign, (np.nan, 1), False, "failed")
            for kind, sign in [("max", 1), ("min", -1), ("max_ratio", 1), ("no_worse_than", 1)]
        ),
    ],
)
def test_each_kind_of_gate(kind, amount, values, higher_is_better, verdict):
    found = check(kind, amount, metric(values, higher_is_better), metric((2, 2), higher_is_better))
    assert (found.verdict, found.passed) == (verdict, verdict == "passed")


def test_a_warning_never_covers_a_value_past_its_limit_nor_half_the_score():
    theirs = metric([1] * 4 + [0] * 6, True)
    found = [check("no_worse_than", 0.02, metric([1] * n + [0] * (10 - n), True), theirs) for n in (3, 2, 1)]
    found += [check("max_drop", 0.4, metric(ours, True), metric((2, 2), True)) for ours in ((1.2, 2.2), (1.5, 1.6))]
    found += [check("no_worse_than", 0.1, metric([ours]), metric([2])) for ours in (2.1, 2.3)]
    assert {(one.verdict, one.passed) for one in found} == {("undecided", False)}
    assert [one.tolerable for one in found] == [True, False, False, True, False, True, False]


def test_an_interim_analysis_does_not_pass_what_all_the_data_would_put_past_its_limit():
    random, early_passes = np.random.default_rng(0), 0
    for _ in range(200):
        ours, theirs = 1 + 1.2 * MARGIN + 0.3 * random.standard_normal(250), np.ones(250)
        found = check("max_drop", MARGIN, metric(ours), metric(theirs), sampling.INTERIM_CONFIDENCE)
        early_passes += found.passed
    assert early_passes <= 1


def answers(random, count, loss):
    """Right 40% of the time, and 6% of answers flip by chance."""
    cells = random.choice(4, count, p=[0.37 - 0.4 * loss, 0.03 + 0.4 * loss, 0.03, 0.57])
    return np.isin(cells, (0, 2)), np.isin(cells, (0, 1)), {"higher_is_better": True}


def log_losses(random, count, loss):
    theirs = random.exponential(3, count)
    return theirs + np.log1p(loss) + 0.5 * random.standard_t(4, count), theirs, {"exponential": True}


def divergences(random, count, loss):
    """Skewed, as a passage's KL is."""
    passages = random.lognormal(-2, 0.6, count)
    ours, theirs = passages * random.lognormal(0, 0.25, (2, count))
    return ours * (1 + loss), theirs, {}


def verdict_of_a_run(task, draw, random, count, loss, fixed):
    ours, theirs, form = draw(random, count, loss)
    sizes = sampling.SampleSizes([] if fixed else [task])
    while True:
        seen = min(sizes.limits.get(task, count), count)
        sides = (metric(side[:seen], **form) for side in (ours, theirs))
        verdict = check("no_worse_than", MARGIN, *sides, confidence=sizes.confidence(task, seen)).verdict
        if verdict != "undecided" or not sizes.take_more(task, seen):
            return verdict


@pytest.mark.parametrize(("task", "draw"), [("a", answers), ("a", log_losses), ("fidelity", divergences)])
@pytest.mark.parametrize(("count", "fixed"), [(10, True), (100, True), (600, False), (5000, False)])
def test_both_error_rates_hold_over_all_interim_analyses(task, draw, count, fixed):
    """The worst variant that must not fail has a loss equal to the margin. `pytest -s` prints the rates."""
    random, rates = np.random.default_rng(count), {}
    for loss, wrong in ((MARGIN, "failed"), (3 * MARGIN, "passed"), (0, "undecided")):
        verdicts = [verdict_of_a_run(task, draw, random, count, loss, fixed) for _ in range(RUNS)]
        rates[wrong] = verdicts.count(wrong) / RUNS
    print(draw.__name__, count, rates)
    assert rates["failed"] <= 0.05 and rates["passed"] <= 0.05
    assert count < 5000 or rates["undecided"] < 0.01


@pytest.fixture
def unsure(recipe):
    """Two passages can't tell these apart."""
    gates = [{"metric": "fidelity.top1", "no_worse_than": {"scheme": "asym"}}]
    sections = {"matrix": {"scheme": ["sym", "asym"]}, "gates": gates}
    return lambda limit=2, **more: recipe(
        eval={"tasks": "fidelity", "context": 16} | ({"limit": limit} if limit else {}), **sections | more
    )


@pytest.mark.parametrize(
    ("policy", "code"), [({}, 1), ({"version": 1}, 1), ({"version": 2}, 1), ({"undecided": "warn"}, 0)]
)
def test_undecided_is_never_shown_as_a_pass(woq, unsure, policy, code):
    result = woq("run", unsure(**policy))
    assert result.code == code and ("undecided" in result.err) == (not code)
    assert ("add `undecided: warn`" in " ".join(result.out.split())) == bool(code)
    assert result.out.startswith("Can't tell") and "scheme=sym: undecided" in result.out and "UNDECIDED" in result.out
    report = json.loads(Path("woq-report/report.json").read_text())
    assert (report["verdict"], report["passed"]) == ("undecided", False)
    assert [check["verdict"] for check in report["variants"][0]["checks"]] == ["undecided"]
    junit = junitparser.JUnitXml.fromfile("woq-report/report.xml")
    assert (junit.failures, junit.skipped) == (code, 1 - code)
    assert "✅" not in Path("woq-report/report.md").read_text().partition("\n")[0]


def test_a_run_that_only_warns_still_fails_a_measured_value_past_its_limit(woq, unsure):
    gates = [{"metric": "fidelity.top1", "max_drop": 0.001}]
    result = woq("run", unsure(1, gates=gates, undecided="warn"), "--json")
    assert (result.code, result.json["summary"]["decision"]) == (1, "Can't tell")
    assert all(check["value"] < check["limit"] for x in result.json["variants"] for check in x["checks"])


def test_a_run_takes_passages_until_it_can_decide(woq, unsure, recipe, monkeypatch):
    monkeypatch.setattr(sampling, "FIRST_BUILTIN_SAMPLE", 4)
    gates = [{"metric": "fidelity.kl", "no_worse_than": {"scheme": "asym"}, "margin": 0.3}]
    result = woq("run", unsure(None, gates=gates), "--json")
    assert result.json["variants"][0]["checks"][0]["verdict"] != "undecided"
    assert result.json["passages"]["fidelity"] in (8, 16, 32, 64, 128)
    assert max(moved["passage"] for moved in result.json["variants"][0]["moved"]) > 128  # they come from all the data
    with_bound = woq("run", unsure(None, gates=[*gates, {"metric": "fidelity.kl", "max": 5}]), "--json")
    assert with_bound.json["passages"]["fidelity"] > 500


def test_a_task_of_lm_eval_grows_to_its_end_and_scores_as_at_once(woq, recipe, passages, monkeypatch):
    monkeypatch.setattr(sampling, "FIRST_SAMPLE", 3)
    sections = {"eval": {"tasks": "lambada_openai", "data": str(passages)}}
    sections["gates"] = [{"metric": "lambada_openai.acc", "max_drop": 0.001}]
    grown = woq("run", recipe(**sections), "--json")
    whole = woq("run", recipe(**sections | {"eval": sections["eval"] | {"limit": 99}}), "--json")
    assert grown.err.count("more passages") >= 3 and grown.code == 1
    assert grown.json["passages"] == {"lambada_openai": len(tiny.sentences(24))}
    assert grown.json["variants"][0]["results"] == whole.json["variants"][0]["results"]
    assert grown.json["tested"] == whole.json["tested"]


def test_an_interim_analysis_samples_all_of_sorted_data(woq, recipe, passages, monkeypatch):
    monkeypatch.setattr(sampling, "FIRST_SAMPLE", 6)
    gates = [{"metric": "lambada_openai.perplexity", "max_ratio": 1000}]
    report = woq("run", recipe(eval={"tasks": "lambada_openai", "data": str(passages)}, gates=gates), "--json").json
    moved, texts = report["variants"][0]["moved"], tiny.sentences(24)
    assert report["passages"] == {"lambada_openai": 6} and max(x["passage"] for x in moved) >= 6
    assert all(x["prompt"] in " ".join(texts[x["passage"]].split()) for x in moved)
