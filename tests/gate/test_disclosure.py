"""What every report and card must say, and what a public one must not."""

import html
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from woqtool.audit.finding import Audit
from woqtool.base.text import without_locations
from woqtool.formats.gguf.card import Card, ShippedFile
from woqtool.targets.checkpoint import CheckpointTarget

SECRET = "quokka"


@pytest.fixture
def summary(monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    monkeypatch.delenv("WOQ_PUBLISH_TEXT", raising=False)
    return lambda: html.unescape((tmp_path / "summary.md").read_text())


@pytest.fixture
def private(recipe, packed, tmp_path):
    """A recipe with private data and an absolute path as a variant's name."""
    (tmp_path / "notes.txt").write_text(f"The {SECRET} leaves at nine. " * 3)
    section = {"tasks": "fidelity", "data": str(tmp_path / "notes.txt"), "context": 128}
    return lambda **more: recipe(eval=section, variants=[{"checkpoint": str(packed)}], **more)


def test_every_form_says_what_was_tested_and_what_the_audit_left(woq, private, packed, summary, monkeypatch):
    audit = Audit([], "woq can't look into a rotation.", notices=["It splits e and an accent otherwise."])
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointTarget, "audit", lambda *_: audit)
        assert woq("run", private()).code == 1
    cached = woq("run", private())
    assert woq("export", packed, "--format", "dense", "-o", "dense").code == 0
    report = json.loads(Path("woq-report/report.json").read_text())
    (variant,), longest = report["variants"], report["tested"]["fidelity"]["longest"]
    assert cached.out.startswith("Can't tell") and variant["notices"] == audit.notices
    assert audit.gap in report["summary"]["why"][0] and f"only {longest} tokens" in report["summary"]["why"][-1]
    gate = variant | {"recipe": "r.yaml", "baseline": {}, "passages": report["passages"]}
    card = Card({}, [ShippedFile("Q8_0", {"a.gguf": ""}, "Modelfile", {}, gate)]).text()
    files = [Path("dense/README.md"), *(Path(f"woq-report/report.{form}") for form in ("md", "html", "xml"))]
    for text in (cached.out, summary(), card, *(file.read_text() for file in files)):
        text = " ".join(html.unescape(text).split())
        assert f"1 passage of notes.txt: {longest} tokens scored, with a longest context of {longest}" in text
        assert audit.gap in text and audit.notices[0] in text


@pytest.mark.parametrize("most", [5, 0])
def test_the_step_summary_and_the_log_hold_no_text_unless_asked(woq, private, packed, summary, monkeypatch, most):
    path = private(gates=[{"metric": "fidelity.kl", "max": most}])
    result = woq("run", path)
    assert SECRET in Path("woq-report/report.md").read_text() and "fidelity.kl" in summary()
    assert SECRET not in summary() + result.out + result.err and str(packed.parent) not in summary()
    monkeypatch.setenv("WOQ_PUBLISH_TEXT", "1")
    assert (SECRET in woq("run", path).out) == (most == 0) and SECRET in summary()


def test_an_error_that_quotes_the_data_stays_out_of_the_step_summary(woq, recipe, summary):
    Path("a.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": [{"image": SECRET}]}]}))
    gates = [{"metric": "chat_fidelity.kl", "max": 1}]
    assert woq("run", recipe(eval={"tasks": "chat_fidelity", "data": "a.jsonl"}, gates=gates)).code == 2
    assert SECRET in Path("woq-report/report.md").read_text()
    assert SECRET not in summary() and "could not run" in summary()


@given(st.lists(st.text("aé._ -", max_size=8).map("b".__add__), min_size=1, max_size=4), st.sampled_from("= ("))
def test_a_published_path_keeps_only_its_last_name(folders, before):
    assert without_locations(f"a{before}/{'/'.join(folders)}/b.gguf, c") == f"a{before}b.gguf, c"


def test_a_url_is_not_published_and_other_slashes_stay():
    assert without_locations("checkpoint=http://10.0.0.7:8000/v1,bits=4") == "checkpoint=(URL),bits=4"
    assert without_locations(text := "owner/model ends with </s> or </think>, 1 / 2 / 3") == text
