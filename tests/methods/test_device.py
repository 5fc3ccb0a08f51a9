"""The solver's device handling, on a pretended device that is as strict as a real one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests import tiny
from woqtool import _native
from woqtool.calibration import network
from woqtool.calibration.products import Gram, Products
from woqtool.calibration.workspace import Store, Workspace
from woqtool.pipeline import calibrate as pipeline
from woqtool.storage.checkpoint.reader import Checkpoint

FIRST = "model.layers.0.self_attn.q_proj"
ELSEWHERE, HOST = torch.device("meta"), torch.device("cpu")


class Remote(torch.Tensor):
    """It says that it is elsewhere, so NumPy and native code can't read it, yet it has values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        shape = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=ELSEWHERE, **shape)
        tensor.values_on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Pretence().__torch_dispatch__(func, types, args, kwargs)


class Pretence(TorchDispatchMode):
    products = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        remote = any(isinstance(tensor, Remote) for tensor in tensors)
        if not remote and (kwargs.get("device") != ELSEWHERE or any(tensor.is_meta for tensor in tensors)):
            return func(*args, **kwargs)
        local = [tensor for tensor in tensors if not isinstance(tensor, Remote) and tensor.ndim]
        if remote and local and func not in (torch.ops.aten.copy_.default, torch.ops.aten.index.Tensor):
            raise AssertionError(f"{func} mixes devices")
        Pretence.products += func in (torch.ops.aten.mm.default, torch.ops.aten.addmm_.default)
        stays = kwargs.get("device") in (None, ELSEWHERE)
        kwargs |= {"device": HOST} if "device" in kwargs else {}
        inner, keywords = tree_map_only(Remote, lambda tensor: tensor.values_on_host, (args, kwargs))
        result = func(*inner, **keywords)
        if func._schema.is_mutable and result is inner[0]:
            return args[0]
        return tree_map_only(torch.Tensor, Remote, result) if stays else result


@pytest.mark.parametrize("options", [{"bits": 4, "target_bits": 3.7}, {"tune_by": "block"}])
@pytest.mark.peers
def test_the_solver_moves_to_the_device(llama, calibrate, divergence, monkeypatch, options):
    options = options | {"method": "tuned", "samples": 6, "self_samples": 0, "seq_len": 32}
    on_cpu = calibrate(llama, **options)
    expected, first = divergence(llama, on_cpu), Checkpoint(on_cpu).weight(FIRST)
    mode = Pretence()
    monkeypatch.setattr(pipeline, "solver_device", lambda _: ELSEWHERE)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**10, 10**10))
    monkeypatch.setattr(Pretence, "products", 0)
    monkeypatch.delattr(_native, "search")
    load = network.load_with
    monkeypatch.setattr(network, "load_with", lambda *arguments: (load(*arguments), mode.__enter__())[0])
    try:
        path = calibrate(llama, solver_device="cuda", **options)
    finally:
        mode.__exit__(None, None, None)
    assert Pretence.products > 100
    # The CPU's own search moves codes in another order, and later layers make up for the difference.
    assert (Checkpoint(path).weight(FIRST).codes() == first.codes()).mean() > 0.8
    assert divergence(llama, path) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("family", "rows"), [("llama", 96), ("gpt2", 96), ("mixtral", 96), ("bloom", 32)])
def test_a_gpus_code_does_as_well_on_the_cpu(family, rows, tmp_path, calibrate, divergence, monkeypatch, caplog):
    """Bloom's blocks are given a bias that was made for one window."""
    folder, batches = tiny.save(family, tmp_path / "model"), []
    expected = divergence(folder, calibrate(folder, samples=12, seq_len=32))
    begin, add = Products.__init__, Gram.add
    monkeypatch.setattr(Products, "__init__", lambda self, *given: begin(self, *given) or setattr(self, "on_device", 1))
    monkeypatch.setattr(Gram, "add", lambda self, x: batches.append(len(x)) or add(self, x))
    monkeypatch.setattr("woqtool.calibration.job.BATCH_TOKENS", 96)
    assert divergence(folder, calibrate(folder, samples=12, seq_len=32)) == pytest.approx(expected, rel=0.15)
    assert max(batches) == rows and ("one at a time" in caplog.text) == (rows == 32)


def test_activations_stay_on_the_device_while_it_has_room(tmp_path):
    workspace = Workspace(tmp_path, memory=400, device_memory=800)
    store, values = Store(workspace), torch.arange(400.0).view(4, 100)
    with Pretence():
        store.set_batch([0, 1, 2, 3], values.to(ELSEWHERE))
        store[1] = values[1:2].to(ELSEWHERE)
        assert store.resident_bytes == {"device": 800, "host": 400}
        assert torch.equal(store.get_batch([0, 1, 2, 3], ELSEWHERE).cpu(), values)


@pytest.mark.parametrize("name", ["cuda", "xpu"])
def test_a_missing_device_is_named_at_once(woq, llama, monkeypatch, name):
    monkeypatch.setattr(getattr(torch, name), "is_available", lambda: False)
    woq("quantize", llama, "--method", "gptq", "--solver-device", name).fails(
        3, f"no {name} device", "--solver-device cpu"
    )
