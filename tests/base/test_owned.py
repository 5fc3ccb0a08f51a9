"""woq replaces or deletes only the files that it wrote, unchanged."""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from woqtool.base.cache import Cache
from woqtool.base.errors import ChangedError, InputError
from woqtool.base.files import write_text
from woqtool.base.owned import OwnedFiles, Owner
from woqtool.evaluation.sample_log import require_log_path, write_log
from woqtool.evaluation.scores import TaskScores
from woqtool.gate.reports import folder as reports


def output(folder="out", owner=None):
    return OwnedFiles(Path(folder), "test", "go elsewhere", owner)


def write(files, **texts):
    with files.writing() as folder:
        for name, text in texts.items():
            (folder / name).write_text(text)


def contents(folder="out"):
    return {path.name: path.read_text() for path in Path(folder).iterdir() if path.is_file() and path.suffix != ".woq"}


def test_only_unchanged_files_are_replaced_or_deleted():
    write(output(), kept="1", stale="1", edited="1")
    Path("out/edited").write_text("mine")
    Path("out/.gitattributes").write_text("mine")
    write(output(), kept="2")
    assert contents() == {"kept": "2", "edited": "mine", ".gitattributes": "mine"}
    output().clear()
    assert sorted(path.name for path in Path("out").iterdir()) == [".gitattributes", "edited"]


def test_each_conflict_names_its_cause():
    write(output(), card="1", edited="1")
    Path("out/edited").write_text("2")
    Path("out/theirs").write_text("1")
    Path("out/folder").mkdir()
    Path("out/link").symlink_to("nowhere")
    for name, cause in {
        "edited": "has changed",
        "theirs": "no record",
        "folder": "no record",
        "link": "no record",
    }.items():
        with pytest.raises(InputError, match=f"{name}.* {cause}.*go elsewhere"):
            output().require_free(["card", name])
    write(output("other", Owner("a", "recipe a")), card="1")
    with pytest.raises(InputError, match="written for recipe a"):
        output("other", Owner("b", "recipe b")).require_free(["card"])


def test_a_copy_with_other_line_ends_is_still_woqs():
    write(output(), card="a\nb\n")
    shutil.copytree(
        "out", "clone", copy_function=lambda a, b: Path(b).write_bytes(Path(a).read_bytes().replace(b"\n", b"\r\n"))
    )
    write(output("clone"), card="new")
    assert contents("clone") == {"card": "new"}


def test_a_failure_or_a_late_edit_loses_nothing():
    write(output(), card="1")
    with pytest.raises(KeyboardInterrupt), output().writing() as folder:
        (folder / "card").write_text("2")
        raise KeyboardInterrupt
    assert contents() == {"card": "1"} and len(list(Path("out").iterdir())) == 2
    with pytest.raises(ChangedError, match="woq-result"), output().writing() as folder:
        (folder / "card").write_text("2")
        Path("out/card").write_text("mine")
    assert (contents(), contents("out/woq-result")) == ({"card": "mine"}, {"card": "2"})


def test_a_run_that_stops_between_two_files_can_be_repeated(monkeypatch):
    write(output(), a="1", b="1")
    replace = Path.replace
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda old, new: 1 / 0 if new.name == "b" else replace(old, new))
        write(output(), a="2", b="2")
    assert contents() == {"a": "2", "b": "1"}
    write(output(), a="3", b="3")
    assert contents() == {"a": "3", "b": "3"}


def test_a_record_vouches_for_nothing_outside_its_folder():
    write(output(), card="same")
    Path("outside").write_text("same")
    record = json.loads(output().record.read_text())
    record["files"] |= dict.fromkeys(["../outside", str(Path("outside").absolute())], record["files"]["card"])
    output().record.write_text(json.dumps(record))
    assert output().unchanged() == ["card"]


JSON = st.recursive(
    st.none() | st.text(max_size=3), lambda x: st.lists(x) | st.dictionaries(st.text(max_size=3), x), max_leaves=5
)


@given(files=JSON, cut=st.integers(0, 80))
def test_a_damaged_record_vouches_for_nothing(tmp_path_factory, files, cut):
    damaged = output(tmp_path_factory.getbasetemp())
    damaged.record.write_text(json.dumps({"key": "", "label": "", "files": files})[:cut])
    assert damaged.unchanged() == []


def test_a_log_replaces_only_an_unchanged_log():
    path, scores = Path("log.jsonl"), {"task": TaskScores(1, {}, [{"prompt": "a"}])}
    path.touch()
    for _ in range(2):
        require_log_path(path)
        write_log(path, scores, {})
    assert json.loads(path.read_text())["prompt"] == "a"
    path.write_text(path.read_text().replace('"a"', '"a", "my_label": 1'))
    with pytest.raises(InputError, match="has changed"):
        require_log_path(path)


def test_a_users_report_stops_the_run_at_its_start(woq, recipe):
    write_text(Path("out/report.md"), "mine")
    woq("run", recipe(model="./absent"), "--out", "out").fails(2, "report.md", "--out")
    assert contents() == {"report.md": "mine"}


def test_a_report_without_a_record_is_set_aside_unless_it_was_edited_later():
    old = {"report.json": json.dumps(dict.fromkeys(["recipe", "build", "variants", "exit_code"])), "report.md": "Ship"}
    for name, text in old.items():
        write_text(Path("out", name), text)
    shutil.copytree("out", "edited")
    reports.prepare(Path("out"))
    assert (contents(), contents("out/earlier-report")) == ({}, old)
    os.utime("edited/report.json", (0, 0))
    with pytest.raises(InputError, match=r"report\.md"):
        reports.prepare(Path("edited"))
    assert contents("edited") == old


def test_init_keeps_a_schema_that_the_user_changed(woq):
    assert not woq("init").err and not woq("init", "--force").err
    Path("recipe.schema.json").write_text("mine")
    assert "is kept" in woq("init", "--force").err and Path("recipe.schema.json").read_text() == "mine"


def test_an_export_leaves_other_files_and_an_edited_card(woq, packed):
    command = ("export", packed, "--format", "dense", "-o", "out")
    for name in (".git/HEAD", ".gitattributes", "LICENSE"):
        write_text(Path("out", name), "mine")
    assert woq(*command).code == 0 and woq(*command, "--force", "--dtype", "bf16").code == 0
    assert {Path("out", name).read_text() for name in (".git/HEAD", ".gitattributes", "LICENSE")} == {"mine"}
    for name in ("README.md", "config.json"):
        before = Path("out", name).read_text()
        Path("out", name).write_text(before + " ")
        woq(*command, "--force").fails(2, name, "has changed")
        Path("out", name).write_text(before)


def test_the_cache_trims_only_its_own_entries(monkeypatch):
    monkeypatch.setenv("WOQ_CACHE_MAX_GB", "0")
    cache = Cache()
    cache.value("key", lambda: 1)
    (entry,) = cache.folder.glob("*.json")
    theirs = [
        cache.folder / name for name in ("a" * 32 + ".json", "novel.unfinished", "." + "b" * 32 + ".gguf.partial")
    ]
    for path in theirs:
        path.write_text("mine")
        os.utime(path, (0, 0))
    cache.trim()
    assert not entry.exists() and all(path.exists() for path in theirs)
