import shutil
from pathlib import Path

import pytest
import torch

from tests import tiny
from woqtool.base.errors import MachineError
from woqtool.engines.torch.blocks import Whole
from woqtool.locations.locate import locate
from woqtool.pipeline import calibrate
from woqtool.pipeline.memory_estimate import MemoryEstimate
from woqtool.pipeline.plan import make_plan
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.sources.source import SourceModel

GPTQ = ("--method", "gptq", "--samples", 32, "--seq-len", 32)


def test_another_models_unfinished_work_is_not_free_disk(woq, llama, monkeypatch):
    (other := Path(".cache/entries", "0" * 32 + ".unfinished")).mkdir(parents=True)
    (other / "work").write_bytes(bytes(20_000_000))
    usage = shutil.disk_usage(".")._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    woq("quantize", llama, *GPTQ).fails(3, "Calibration needs")


def test_a_gpus_need_is_held_against_the_gpu_and_leaves_the_hosts_memory(llama, monkeypatch):
    source, gpu = SourceModel(locate(llama)), "cuda"
    estimate = MemoryEstimate(source, [make_plan(source, QuantizeSettings()).file_bytes], 32, 128)
    monkeypatch.setattr(calibrate, "available_memory", lambda: estimate.whole_model)
    needed = estimate.block + estimate.on_device
    assert needed > estimate.whole_model  # so small a model's batch of windows is the larger need
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (needed, 0))
    assert calibrate._require_memory(estimate, False, "cpu", "it") == (0, 0)
    on_host, on_device = calibrate._require_memory(estimate, False, gpu, "it")
    assert on_host > estimate.whole_model / 3 and on_device == 0
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (needed + 2000, 0))
    assert calibrate._require_memory(estimate, False, gpu, "it") == (on_host, 1000)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (needed - 1, 0))
    with pytest.raises(MachineError, match="on cuda"):
        calibrate._require_memory(estimate, True, gpu, "it")


def test_a_model_that_is_one_block_gets_the_smaller_budget(woq, llama, monkeypatch):
    budgets, workspace = [], calibrate.Workspace
    Path("a.txt").write_text(" ".join(tiny.sentences(3)))
    monkeypatch.setattr(calibrate, "available_memory", lambda: 10**8)
    monkeypatch.setattr(
        calibrate, "Workspace", lambda folder, *memory: budgets.append(memory[0]) or workspace(folder, *memory)
    )
    woq("quantize", llama, *GPTQ, "--calibration", "a.txt")
    monkeypatch.setattr("woqtool.calibration.network.find_blocks", lambda model, _, probes: Whole(model, probes))
    woq("quantize", llama, *GPTQ, "--calibration", "a.txt", "--force")
    apart, whole = filter(None, budgets)  # The workspace that holds the effort has no budget.
    assert whole < apart
