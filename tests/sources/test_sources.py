import codecs
import io
import json
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import woqtool
from tests import oracles, tiny
from woqtool.base.errors import InputError
from woqtool.sources.assets import Assets
from woqtool.sources.tensors import to_torch
from woqtool.sources.torch_file import read_torch_file


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def edit_weights(folder, change):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def save_shards(state, folder, index_name, save):
    names = list(state)
    shards = {f"part-{i}-of-2.{index_name.split('.')[1]}": names[i::2] for i in range(2)}
    for file, keys in shards.items():
        save({key: state[key].clone() for key in keys}, folder / file)
    (folder / index_name).write_text(json.dumps({"weight_map": {k: f for f, keys in shards.items() for k in keys}}))


WAYS_TO_SAVE = {
    "bin": lambda state, folder: torch.save(state, folder / "pytorch_model.bin"),
    "old bin, no prefix, no head": lambda state, folder: torch.save(
        {key.removeprefix("model."): value for key, value in state.items() if key != "lm_head.weight"},
        folder / "pytorch_model.bin",
        _use_new_zipfile_serialization=False,
    ),
    "sharded bin": lambda state, folder: save_shards(state, folder, "pytorch_model.bin.index.json", torch.save),
    "sharded safetensors": lambda state, folder: save_shards(
        state, folder, "model.safetensors.index.json", safetensors.torch.save_file
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_an_fp16_opt_gives_the_same_bytes_however_it_is_saved(woq, way, tmp_path, passages):
    model = tiny.build("opt").half()
    folder = tiny.save(model, tmp_path / "opt", bos=True)
    expected = woqtool.quantize(folder, "expected.safetensors").path.read_bytes()
    (folder / "model.safetensors").unlink()
    WAYS_TO_SAVE[way](model.state_dict(), folder)
    assert woq("quantize", folder, "--bits", 4, "--scheme", "asym").code == 0
    assert (tmp_path / "packed.safetensors").read_bytes() == expected
    result = woq("eval", "--task", "lambada_openai", "--data", passages, "--limit", 2, "--json").json
    assert result["adds_bos"] and result["results"]["lambada_openai"]["perplexity"] > 1


@pytest.mark.parametrize("zipped", [True, False])
def test_views_and_every_type_in_a_bin_read_as_torch_reads_them(zipped, tmp_path):
    base = torch.arange(60.0).reshape(6, 10)
    state = {"whole": base, "transposed": base.T, "slice": base[2:5, 1:8:2], "row": base[3], "scalar": torch.tensor(7)}
    state |= {str(t): base.to(t) for t in (torch.bfloat16, torch.half, torch.double, torch.bool, torch.uint8)}
    state |= {"parameter": torch.nn.Parameter(base.clone()), "expanded": torch.arange(4).expand(3, 4)}
    torch.save(state, path := tmp_path / "model.bin", _use_new_zipfile_serialization=zipped)
    with path.open("rb") as file:
        extents = read_torch_file(file, "model.bin")
        for name, tensor in state.items():
            assert torch.equal(to_torch(extents[name].read(file)), tensor), name
        assert torch.equal(to_torch(extents["transposed"].read(file, slice(2, 4))), base.T[2:4])


@given(st.booleans(), st.floats(0, 1, exclude_max=True), st.integers(0, 255), st.booleans())
def test_a_damaged_bin_is_read_or_refused(zipped, where, byte, cut):
    torch.save({"a": torch.ones(2, 3)}, buffer := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    data = bytearray(buffer.getvalue())
    data[int(where * len(data))] = byte
    data = data[: int(where * len(data))] if cut else data
    try:
        extents = read_torch_file(io.BytesIO(data), "model.bin")
    except InputError:
        return
    assert all(extent.offset + extent.nbytes <= len(data) for extent in extents.values())


def test_a_pickle_that_would_run_code_is_refused(woq, folder, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"a": Trap()}, folder / "pytorch_model.bin")
    woq("quantize", folder).fails(2, "mkdir", "runs no code")
    assert not (tmp_path / "ran").exists()


def test_conv1d_is_grouped_along_its_inputs_and_stale_masks_are_dropped(woq, tmp_path):
    model = tiny.build("gpt2")
    folder = tiny.save(model, tmp_path / "gpt2")
    state = model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}
    safetensors.torch.save_file(state, folder / "model.safetensors")
    assert woq("quantize", folder, "--skip", "*.1.mlp.c_fc", "--json").json["dropped"] == ["h.0.attn.bias"]
    path = tmp_path / "packed.safetensors"
    expected = oracles.values(
        *oracles.round_to_nearest(state["h.0.mlp.c_fc.weight"].numpy().T, 4, 32, "asym", "bf16"), 32
    )
    np.testing.assert_array_equal(oracles.dequantized(path)["transformer.h.0.mlp.c_fc"], expected)
    assert torch.equal(oracles.read(path)[0]["transformer.h.1.mlp.c_fc.weight"], state["h.1.mlp.c_fc.weight"])


def test_tensors_that_transformers_ignores_are_kept_and_listed(woq, folder, tmp_path):
    extra = torch.randn(8, 8).bfloat16()
    edit_weights(folder, lambda tensors: tensors.update({"mtp.fc.weight": extra}))
    assert "mtp.fc.weight" in woq("quantize", folder).out
    assert woq("inspect", "--json").json["ignored"] == ["mtp.fc.weight"]
    assert torch.equal(oracles.read(tmp_path / "packed.safetensors")[0]["mtp.fc.weight"], extra)
    assert woqtool.load()(torch.tensor([[1]])).logits.isfinite().all()


def test_files_saved_on_windows_give_the_same_model(woq, folder, packed, tmp_path):
    folder = folder.rename(tmp_path / "mon modèle [v2]")
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    result = woq("quantize", folder, "-o", "où ça/[red]a b.safetensors")
    assert "[red]a b.safetensors" in result.out
    (tensors, metadata), (clean, clean_metadata) = (
        oracles.read(tmp_path / "où ça/[red]a b.safetensors"),
        oracles.read(packed),
    )
    assert metadata["source"]["fingerprint"] == clean_metadata["source"]["fingerprint"]
    assert all(torch.equal(tensors[name], clean[name]) for name in clean if not name.startswith("woq.files."))
    assert tensors["woq.files.config.json"].numpy().tobytes() == (folder / "config.json").read_bytes()
    assert woq("eval", "où ça/[red]a b.safetensors", "--task", "fidelity", "--limit", 1).code == 0


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_nan_in_the_source_names_the_tensor(woq, folder, tmp_path, name):
    edit_weights(folder, lambda tensors: tensors[name].view(-1)[-1:].fill_(torch.nan))
    woq("quantize", folder).fails(2, name, "NaN")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, ["already quantized", "float model"]),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, ["remote code"]),
        ({"auto_map": {"AutoModelForCausalLM": "code.Mine"}}, ["remote code"]),
        ({"model_type": "from-the-future"}, ["from-the-future", "upgrade transformers"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["not a causal language model"]),
        ({"model_type": "bert", "architectures": None}, ["not a causal language model"]),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, ["not a causal language model"]),
        ({"num_hidden_layers": 10**9}, ["limit is 1024"]),
        ({"num_hidden_layers": 3}, ["lacks", "model.layers.2"]),
        ({"num_hidden_layers": 1}, ["model.layers.1", "config"]),
        ({"intermediate_size": 10**12}, ["config calls for"]),
    ],
)
def test_a_config_that_woq_cannot_honour_is_refused(woq, folder, tmp_path, changes, phrases):
    (folder / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_json(folder / "config.json", **changes)
    woq("quantize", folder).fails(2, *phrases)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_config_cannot_choose_a_kernel_from_the_hub(folder):
    tiny.edit_json(folder / "config.json", attn_implementation="someone/kernel", _attn_implementation="someone/kernel")
    assert woqtool.load(woqtool.quantize(folder).path).config._attn_implementation == "sdpa"


def test_experts_in_mxfp4_are_decoded_as_transformers_decodes_them(woq, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = tiny.save("gpt_oss", tmp_path / "model", num_local_experts=4)
    tensors, random = safetensors.torch.load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    packed = dict(tensors)
    for name in [name for name, values in tensors.items() if values.ndim == 3]:
        experts, k, n = packed.pop(name).shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8, generator=random)
        scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8, generator=random)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    expected = oracles.dequantized(woqtool.quantize(folder, "float.safetensors").path)
    safetensors.torch.save_file(packed, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    found = oracles.dequantized(woqtool.quantize(folder).path)
    assert all(torch.equal(found[name], values) for name, values in expected.items())
    assert woq("diagnose").code == 0 and woq("export", "--format", "dense", "-o", "dense").code == 0
    tokens = torch.tensor([[5, 6, 7]])
    dense = transformers.AutoModelForCausalLM.from_pretrained("dense")(tokens).logits.detach()
    assert oracles.relative_error(woqtool.load(compute="fp32")(tokens).logits, dense) < 1e-4


def test_what_is_not_a_whole_model_is_told_apart(woq, folder, packed):
    woq("quantize", "./no/such/folder").fails(2, "no folder")
    woq("quantize", packed).fails(2, "is a file")
    data = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(data[:-100])
    woq("quantize", folder).fails(2, "truncated")
    (folder / "model.safetensors").unlink()
    woq("quantize", folder).fails(2, "model.safetensors", "pytorch_model.bin")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../elsewhere"}}')
    woq("quantize", folder).fails(2, "lacks ../elsewhere")
    (folder / "model.safetensors").write_bytes(data)
    (folder / "config.json").write_text("{")
    woq("quantize", folder).fails(2, "config.json", "not valid JSON")


def test_a_model_without_a_tokenizer_loads_but_is_not_scored(woq, tmp_path):
    tiny.build("llama").save_pretrained(tmp_path / "bare")
    assert "no tokenizer" in woq("quantize", "bare").err
    assert isinstance(woqtool.load(), transformers.LlamaForCausalLM)
    woq("eval", "--task", "fidelity").fails(2, "no tokenizer")


def test_importing_a_model_class_fetches_no_kernel(monkeypatch):
    kernels = pytest.importorskip("kernels")
    asked = []
    monkeypatch.setattr(kernels, "get_kernel", lambda name, **_: asked.append(name))
    assert Assets({"config.json": b'{"model_type": "gpt_neo"}'}, "model").model_class.__name__ == "GPTNeoForCausalLM"
    assert asked == []
