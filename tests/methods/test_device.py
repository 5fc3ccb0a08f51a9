"""The solver's device handling, on a pretended device that is as strict as a real one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from woqtool.calibration import network
from woqtool.checkpoint.reader import Checkpoint
from woqtool.pipeline import calibrate as pipeline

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
def test_the_solver_moves_to_the_device(llama, calibrate, divergence, monkeypatch, options):
    options = options | {"method": "tuned", "samples": 6, "seq_len": 32}
    on_cpu = calibrate(llama, **options)
    expected, first = divergence(llama, on_cpu), Checkpoint(on_cpu).weight(FIRST)
    mode = Pretence()
    monkeypatch.setattr(pipeline, "solver_device", lambda _: ELSEWHERE)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**10, 10**10))
    monkeypatch.setattr(Pretence, "products", 0)
    load = network.load_with
    monkeypatch.setattr(network, "load_with", lambda *arguments: (load(*arguments), mode.__enter__())[0])
    try:
        path = calibrate(llama, solver_device="cuda", **options)
    finally:
        mode.__exit__(None, None, None)
    assert Pretence.products > 100
    # The CPU's own kernels sum in another order. A few ties fall otherwise, and later layers make up for those.
    assert (Checkpoint(path).weight(FIRST).codes() == first.codes()).mean() > 0.9
    assert divergence(llama, path) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("name", ["cuda", "xpu"])
def test_a_missing_device_is_named_at_once(woq, llama, monkeypatch, name):
    monkeypatch.setattr(getattr(torch, name), "is_available", lambda: False)
    woq("quantize", llama, "--method", "gptq", "--solver-device", name).fails(
        3, f"no {name} device", "--solver-device cpu"
    )
