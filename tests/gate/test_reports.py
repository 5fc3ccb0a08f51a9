"""Each form, through a real consumer of it, with names that try to be markup."""

import shutil

import junitparser
import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from tests import faults
from woqtool.runtime import hardware

NAME = '<img src=x onerror="document.title=1"> | *a* [b](c) `d` [/red] www.e.org & ]]>'
LAYER = "model.layers.1.mlp.down_proj"


@pytest.fixture
def failed(woq, recipe, monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    monkeypatch.setattr(hardware, "usable_isas", lambda: ["scalar"])
    faults.break_quantizer(monkeypatch, faults.zeros_off_by_one, LAYER)
    variants = [{"name": NAME}, {"name": "sym", "scheme": "sym"}, {"name": "bell\a", "isa": "avx2"}]
    gates = [
        {"metric": "fidelity.kl", "where": {"name": NAME}, "no_worse_than": {"name": "sym"}},
        {"metric": "fidelity.top1", "min": 0.1},
    ]
    result = woq("run", recipe(variants=variants, gates=gates, allow_skip=True))
    assert result.code == 1
    return result


def test_the_terminal(failed):
    assert f"{NAME}: failed" in failed.out
    assert LAYER in failed.out and "zero points are off by one" in failed.out
    assert "\a" not in failed.out + failed.err


def test_junit(failed):
    report = junitparser.JUnitXml.fromfile("woq-report/report.xml")
    assert (report.tests, report.failures, report.errors, report.skipped) == (5, 2, 0, 1)
    suite = next(iter(report))
    assert suite.name == NAME
    assert LAYER in next(iter(suite)).result[0].text


@pytest.mark.parametrize("name", ["woq-report/report.md", "summary.md"])
def test_markdown(failed, tmp_path, name):
    text = (tmp_path / name).read_text()
    inline = [
        child for token in MarkdownIt().enable(["table", "strikethrough"]).parse(text) for child in token.children or ()
    ]
    assert {token.type for token in inline} == {"text"}
    assert {NAME, LAYER} <= {token.content for token in inline}


def test_html_in_a_browser(failed, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 420, "height": 800})
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(address := (tmp_path / "woq-report/report.html").as_uri())
        assert (requests, errors) == ([address], [])
        assert page.locator("img, script").count() == 0
        assert page.get_by_role("cell", name=NAME).first.inner_text() == NAME
        assert page.locator("h1").inner_text() == "Don't ship" and LAYER in page.locator("header").inner_text()
        assert page.locator("#verdict").inner_text().startswith("FAILED")
        assert page.locator("#quality circle").count() == 4
        dots = page.locator("#layers circle").all()
        assert len(dots) == 32
        assert min(dots, key=lambda dot: dot.bounding_box()["y"]).text_content().startswith(LAYER)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_name_is_no_command_to_a_ci_server_and_junit_names_are_distinct(woq, recipe):
    variants = [{"name": "a\n::error::b ::warning file=c::d ##[error]e"}]
    result = woq("run", recipe(variants=variants, gates=[{"metric": "fidelity.kl", "max": bound} for bound in (5, 6)]))
    for command in ("::error", "::warning", "##["):
        assert command not in result.out + result.err
    (suite,) = junitparser.JUnitXml.fromfile("woq-report/report.xml")
    assert len({case.name for case in suite}) == 2
