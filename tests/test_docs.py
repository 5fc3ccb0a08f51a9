"""The manual's commands and links."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from tests import family_table
from woqtool.cli.main import program

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_says_where_its_data_comes_from(page):
    text = page.read_text(encoding="utf-8")
    blocks = "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    for line in re.findall(r"(?:^|&& )woq (.*?)(?= &&|$)", blocks, re.MULTILINE):
        command, words = typer.main.get_command(program()), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("woq", words)
    assert "wiki." not in text or "fetch_data.py" in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_table_of_families_is_the_codes():
    assert family_table.table() in (ROOT / "docs/families.md").read_text(encoding="utf-8")
