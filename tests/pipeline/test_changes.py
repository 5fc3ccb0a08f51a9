"""Nothing changes under a running job unnoticed."""

import os
import shutil
from pathlib import Path

import pytest

import woqtool
from tests import tiny
from woqtool.evaluation import builtin
from woqtool.methods.gptq.block_solver import BlockSolver
from woqtool.storage.safetensors import TensorWriter

GPTQ = ("--method", "gptq", "--samples", 2, "--seq-len", 16)


def during(monkeypatch, owner, name, action):
    """Does `action` once, just before the first call."""
    original, pending = getattr(owner, name), [action]

    def call(*arguments, **options):
        while pending:
            pending.pop()()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, call)


def overwrite_end(path):
    """In place, and with its size and time as they were."""
    before = path.stat()
    with path.open("rb+") as file:
        file.seek(-2, 2)
        file.write(b"  ")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def model(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


@pytest.mark.parametrize("name", ["model/model.safetensors", "model/config.json", "model/adapter_config.json", "a.txt"])
def test_a_change_during_calibration_is_an_error_and_spoils_no_later_run(woq, model, monkeypatch, name):
    Path("a.txt").write_text(" ".join(tiny.sentences(9)))
    path = Path(name)
    old = path.read_bytes() if path.exists() else None
    during(monkeypatch, BlockSolver, "advance", lambda: overwrite_end(path) if old else path.write_text("{}"))
    woq("quantize", model, *GPTQ, "--calibration", "a.txt").fails(2, path.name, "changed while")
    assert not Path("packed.safetensors").exists()
    path.write_bytes(old) if old else path.unlink()
    assert woq("quantize", model, *GPTQ, "--calibration", "a.txt").code == 0
    monkeypatch.setenv("WOQ_CACHE_DIR", "another")
    assert woq("quantize", model, *GPTQ, "--calibration", "a.txt", "-o", "fresh").code == 0
    assert Path("fresh").read_bytes() == Path("packed.safetensors").read_bytes()


def test_a_log_that_grows_beside_the_model_is_no_change(woq, model, monkeypatch):
    (model / "train.log").write_text("a")
    during(monkeypatch, BlockSolver, "advance", lambda: (model / "train.log").write_text("ab"))
    assert woq("quantize", model, *GPTQ).code == 0


@pytest.mark.parametrize("name", ["model/model.safetensors", "shipped.safetensors", "a.txt"])
def test_a_change_during_a_gate_is_an_error_and_no_score_is_cached(woq, model, monkeypatch, name):
    Path("a.txt").write_text(" ".join(tiny.sentences(9)))
    woqtool.quantize(model, "shipped.safetensors")
    Path("r.yaml").write_text(
        "model: model\nvariants: [{checkpoint: shipped.safetensors}]\neval: {tasks: fidelity, data: a.txt}\n"
        "gates: [{metric: fidelity.kl, max: 9}]"
    )
    during(monkeypatch, builtin, "summarize", lambda: overwrite_end(Path(name)))
    woq("run", "r.yaml").fails(2, Path(name).name, "changed while")
    assert not any(b'"scores"' in path.read_bytes() for path in Path(".cache/entries").glob("*.json"))


@pytest.mark.parametrize("options", [(), GPTQ])
def test_an_output_that_appears_meanwhile_is_kept_and_so_is_the_work(woq, model, monkeypatch, options):
    during(monkeypatch, TensorWriter, "finish", lambda: Path("packed.safetensors").write_text("theirs"))
    woq("quantize", model, *options).fails(2, "is kept", "packed-2.safetensors")
    assert Path("packed.safetensors").read_text() == "theirs"
    assert woq("inspect", "packed-2.safetensors", "--verify").code == 0


@pytest.mark.parametrize(
    ("format", "theirs", "ours"), [("gguf", "out", "out-2"), ("dense", "out/README.md", "out/woq-result")]
)
def test_an_export_keeps_what_appears_meanwhile_even_with_force(woq, packed, monkeypatch, format, theirs, ours):
    from woqtool.storage.checkpoint.reader import Checkpoint

    def appear():
        Path(theirs).parent.mkdir(exist_ok=True)
        Path(theirs).write_text("theirs")

    during(monkeypatch, Checkpoint, "weight", appear)
    woq("export", packed, "--format", format, "-o", "out", "--force").fails(2, "is kept", ours)
    assert Path(theirs).read_text() == "theirs" and Path(ours).exists()


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_generator_needs_its_file_only_to_load(packed, tmp_path, monkeypatch, engine):
    expected = woqtool.Generator(packed, engine=engine).generate("Hi", chat=True, max_new_tokens=4).text
    generator = woqtool.Generator(shutil.copy(packed, "own.safetensors"), engine=engine)
    Path("own.safetensors").unlink()
    monkeypatch.chdir(tmp_path.parent)
    assert generator.generate("Hi", chat=True, max_new_tokens=4).text == expected
