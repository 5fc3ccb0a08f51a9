"""Several GGUFs from one run are those that separate runs make, for less work."""

from pathlib import Path

import pytest

import woqtool
from woqtool.calibration import job
from woqtool.evaluation.fidelity import default_text
from woqtool.methods.gptq import solve as gptq
from woqtool.methods.gptq.block_solver import BlockSolver
from woqtool.storage.gguf.plan import GgufPlan


@pytest.fixture
def text():
    Path("text.txt").write_text(default_text(), encoding="utf-8")
    return {"calibration": "text.txt", "samples": 6, "seq_len": 32}


def counted(monkeypatch, owner, name, stop_at=0):
    calls, real = [], getattr(owner, name)

    def counting(*arguments):
        calls.append(name)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, counting)
    return calls


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(("method", "sweeps", "passes"), [("rtn", 3, 0), ("gptq", 1, 2), ("tuned", 1, 2)])
def test_a_ladder_shares_its_work_and_changes_no_byte(wide, text, monkeypatch, method, sweeps, passes):
    kinds, options = ["IQ2_M", "Q4_K_M", "Q5_0", "F16"], text | {"method": method, "self_samples": 0}
    with monkeypatch.context() as patch:
        swept, exact = counted(patch, job, "sweep"), counted(patch, gptq, "ExactBlock")
        ladder = woqtool.quantize(wide, "out", gguf_type=kinds, **options)
    assert (len(swept), len(exact)) == (sweeps, passes)
    assert [file.path for file in ladder.files] == [Path(f"out/wide-{kind}.gguf") for kind in kinds]
    assert ladder.file_bytes == sum(map(len, contents("out").values()))
    for kind, file in list(zip(kinds, ladder.files, strict=True))[1:]:
        own = options if method != "rtn" or kind == "Q4_K_M" else {}
        assert woqtool.quantize(wide, f"{kind}.gguf", gguf_type=kind, **own).path.read_bytes() == file.path.read_bytes()


def test_a_ladder_goes_on_after_a_kill(wide, text, monkeypatch):
    options = text | {"gguf_type": "Q3_K,Q4_0", "method": "gptq"}
    woqtool.quantize(wide, "whole", **options)
    # The first kill comes between two files' turns at the last block, and the second once one file has been written.
    for owner, name, stop_at in ((BlockSolver, "advance", 4), (GgufPlan, "write", 2)):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            counted(patch, owner, name, stop_at)
            woqtool.quantize(wide, "out", **options)
        assert not list(Path().glob("out/*"))
    repeated = [counted(monkeypatch, job, "sweep"), counted(monkeypatch, gptq, "ExactBlock")]
    woqtool.quantize(wide, "out", **options)
    assert contents("out") == contents("whole") and repeated == [[], []]


def test_a_list_is_checked_before_any_work(woq, llama):
    planned = woq("quantize", llama, "--gguf-type", "q8_0, Q4_0,Q8_0", "--model-name", "A b", "--dry-run", "--json")
    assert [file["path"] for file in planned.json["files"]] == ["A-b-GGUF/A-b-Q8_0.gguf", "A-b-GGUF/A-b-Q4_0.gguf"]
    woq("quantize", llama, "--gguf-type", "Q8_0,Q4_0", "-o", "a.gguf").fails(2, "fills a folder")
    woq("quantize", llama, "--gguf-type", "Q8_0,auto", "--target-size", "1MB").fails(2, "auto")
    woq("quantize", llama, "--gguf-type", "Q8_0,Q9").fails(2, "Q9")
    assert "out/llama-Q4_0.gguf" in woq("quantize", llama, "--gguf-type", "Q4_0", "-o", "out/").out.replace(
        llama.name, "llama"
    )
    woq("quantize", llama, "--gguf-type", "Q8_0,Q4_0", "-o", "out").fails(2, "Q4_0.gguf exists")
    assert len(contents("out")) == 1
    assert woqtool.quantize(llama, "one", gguf_type=["Q8_0"], dry_run=True).files[0].path.parent == Path("one")
