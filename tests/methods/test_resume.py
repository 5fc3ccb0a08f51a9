import os
import shutil
import signal
import subprocess
import sys

import pytest

import woqtool
from tests import tiny
from woqtool.base.cache import Cache
from woqtool.calibration import job
from woqtool.calibration.workspace import Workspace
from woqtool.methods.gptq import solve as gptq
from woqtool.methods.gptq.block_solver import BlockSolver
from woqtool.methods.tuned import solve as tuned
from woqtool.pipeline import calibrate as pipeline
from woqtool.pipeline import self_text
from woqtool.storage.checkpoint.reader import Checkpoint

SMALL = {"samples": 6, "seq_len": 32}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("deep") / "model", num_hidden_layers=4)


def interrupt(monkeypatch, owner, name, calls):
    """Ctrl-C at that call of a function."""
    healthy, made = getattr(owner, name), []

    def wrapper(*arguments):
        made.append(1)
        if len(made) == calls:
            raise KeyboardInterrupt
        return healthy(*arguments)

    monkeypatch.setattr(owner, name, wrapper)
    return made


@pytest.mark.parametrize(
    ("options", "owner", "name", "calls", "blocks_left"),
    [
        ({}, BlockSolver, "advance", 3, 2),
        ({}, gptq, "_save_streams", 3, 1),
        ({"method": "tuned", "tune_by": "block"}, gptq, "_save_streams", 2, 2),
        ({"method": "tuned"}, tuned.Tuning, "learn", 2, 0),
        ({"bits": 4, "target_bits": 3.7}, BlockSolver, "advance", 2, 3),
        ({"bits": 4, "head_bits": "auto", "gguf_type": "Q4_K_M"}, BlockSolver, "advance", 3, 2),
        ({"bits": 4, "head_bits": 4, "gguf_type": "IQ4_NL", "method": "tuned"}, tuned.Tuning, "learn", 2, 0),
    ],
)
def test_a_stopped_run_goes_on_and_writes_the_same_bytes(
    deep, calibrate, monkeypatch, tmp_path, options, owner, name, calls, blocks_left
):
    monkeypatch.setattr(tuned, "ROUND_WINDOWS", 2)
    expected = calibrate(deep, "whole", **SMALL | options).read_bytes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, owner, name, calls)
        calibrate(deep, **SMALL | options)
    assert not (tmp_path / "packed.safetensors").exists()
    monkeypatch.setenv("WOQ_CACHE_MAX_GB", "0")
    Cache().trim()
    saved = interrupt(monkeypatch, gptq, "_save_block", 0)
    assert calibrate(deep, **SMALL | options).read_bytes() == expected
    assert len(saved) == blocks_left
    assert not list((tmp_path / ".cache").rglob("*.unfinished"))


@pytest.mark.parametrize("options", [{"target_bits": 3.7}, {"head_bits": "auto", "gguf_type": "Q4_K_M"}])
def test_a_run_that_chooses_grids_sweeps_once_even_if_it_is_stopped(llama, calibrate, monkeypatch, options):
    options = SMALL | {"bits": 4} | options
    sweeps = interrupt(monkeypatch, job, "sweep", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, gptq, "_solve_ends", 1)
        calibrate(llama, **options)
    calibrate(llama, **options)
    assert len(sweeps) == 1


@pytest.mark.parametrize("memories", [(10**10, 1000), (1000, 10**10)])
def test_a_run_keeps_its_text_when_the_free_memory_changes(deep, calibrate, monkeypatch, memories):
    options, memory = SMALL | {"method": "tuned", "self_samples": None}, "woqtool.pipeline.self_text.available_memory"
    monkeypatch.setattr(memory, lambda: memories[0])
    expected = calibrate(deep, "whole", **options).read_bytes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, BlockSolver, "advance", 3)
        calibrate(deep, **options)
    monkeypatch.setattr(memory, lambda: memories[1])
    saved = interrupt(monkeypatch, gptq, "_save_block", 0)
    assert calibrate(deep, **options).read_bytes() == expected and len(saved) == 2


@pytest.mark.parametrize("shortage", ["no whole steps", "no own text", "a narrower copy"])
def test_a_gate_does_not_reuse_what_it_made_with_less_memory(woq, llama, recipe, text, monkeypatch, shortage):
    options = SMALL | {"method": "tuned", "calibration": str(text), "samples": 2}
    path = recipe(quantize=options, eval={"tasks": ["fidelity"], "limit": 1, "context": 16})
    copy_bytes = woqtool.quantize(llama, bits=8, dry_run=True).file_bytes

    def files_after_a_run(is_short):
        with monkeypatch.context() as patch:
            if is_short and shortage == "no whole steps":
                patch.setattr(pipeline, "_free_memory", lambda _: 0)
            elif is_short:
                patch.setattr(self_text, "available_memory", lambda: copy_bytes if "copy" in shortage else 0)
                patch.setattr(self_text, "COPY_MEMORY_SHARE", 0.99)
            woq("run", path)
        return {file.read_bytes() for file in Cache().folder.glob("*.safetensors")}

    (lesser,) = files_after_a_run(is_short=True)
    (fuller,) = files_after_a_run(is_short=False) - {lesser}
    monkeypatch.setenv("WOQ_CACHE_DIR", "another cache")
    assert woqtool.quantize(llama, **options).path.read_bytes() == fuller


def test_a_gate_makes_its_file_again_for_a_source_with_another_name(woq, llama, recipe):
    for name in ("first", "second"):
        shutil.copytree(llama, name)
        woq("run", recipe(model=f"./{name}", eval={"tasks": ["fidelity"], "limit": 1, "context": 16}))
    assert {Checkpoint(file).source["folder"] for file in Cache().folder.glob("*.safetensors")} == {"first", "second"}


@pytest.mark.parametrize(
    ("entry", "blocks_left"),
    [("stream 3 0", 1), ("solved model.layers.1.mlp.up_proj", 3), ("hessian model.layers.3.mlp.down_proj", 1)],
)
def test_damaged_work_is_done_again_from_the_last_good_block(deep, calibrate, monkeypatch, entry, blocks_left):
    expected = calibrate(deep, "whole", **SMALL).read_bytes()
    paths, path_of = {}, Workspace._path
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, BlockSolver, "advance", 4)
        patch.setattr(Workspace, "_path", lambda self, name: paths.update({name: path_of(self, name)}) or paths[name])
        calibrate(deep, **SMALL)
    path = paths[entry]
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    saved = interrupt(monkeypatch, gptq, "_save_block", 0)
    assert calibrate(deep, **SMALL).read_bytes() == expected
    assert len(saved) == blocks_left


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_kill_9(woq, deep, text, tmp_path):
    command = ["quantize", deep, "--method", "gptq", "--calibration", text, "--samples", 40, "--seq-len", 64]
    with subprocess.Popen(
        [sys.executable, "-m", "woqtool", *map(str, command)], stderr=subprocess.PIPE, text=True
    ) as run:
        assert any(line.startswith("Block 1 of 4") for line in run.stderr)
        os.kill(run.pid, signal.SIGKILL)
    assert "Going on from an earlier run" in woq(*command).err
    assert "Going on" not in woq(*command, "-o", "whole").err
    assert (tmp_path / "packed.safetensors").read_bytes() == (tmp_path / "whole").read_bytes()


def test_activations_on_disk_give_the_same_bytes(deep, calibrate, monkeypatch):
    expected = calibrate(deep, method="tuned", **SMALL).read_bytes()
    refused, room = [], Workspace.has_room
    monkeypatch.setattr(pipeline, "Workspace", lambda folder, *_: Workspace(folder, 100_000))
    monkeypatch.setattr(Workspace, "has_room", lambda self, size: room(self, size) or refused.append(size))
    assert calibrate(deep, method="tuned", **SMALL).read_bytes() == expected and refused


def test_other_settings_do_not_go_on_from_this_work(deep, calibrate, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, BlockSolver, "advance", 3)
        calibrate(deep, **SMALL)
    saved = interrupt(monkeypatch, gptq, "_save_block", 0)
    calibrate(deep, seed=1, **SMALL)
    assert len(saved) == 4
