import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import woqtool
from tests import oracles
from woqtool.base.errors import InputError
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.safetensors import read_header

FIXTURES = Path(__file__).parent.parent.parent / "fixtures"
LAYER = "model.layers.1.mlp.down_proj"


def split(path):
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def join(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_the_safetensors_library_reads_what_the_format_promises(llama, packed):
    tensors, metadata = oracles.read(packed)
    assert list(split(packed)[0]["__metadata__"]) == ["woq"]
    assert list(metadata) == sorted(metadata)
    assert metadata["format_version"] == 1
    assert metadata["layers"][LAYER] == {"bits": 4, "group_size": 32, "scheme": "asym", "method": "rtn"}
    assert metadata["layers"]["lm_head"] == {"bits": 8, "group_size": 32, "scheme": "sym", "method": "rtn"}
    assert (metadata["source"]["folder"], metadata["source"]["class"]) == ("llama", "LlamaForCausalLM")
    assert {name.removeprefix(LAYER): (t.dtype, list(t.shape)) for name, t in tensors.items() if LAYER in name} == {
        ".weight_packed": (torch.int32, [96, 20]),
        ".weight_scale": (torch.bfloat16, [96, 5]),
        ".weight_zero_point": (torch.int32, [12, 5]),
        ".weight_shape": (torch.int64, [2]),
    }
    for name, tensor in tensors.items():
        assert xxhash.xxh3_64_hexdigest(tensor.view(torch.uint8).numpy().tobytes()) == metadata["checksums"][name]
    for name in (
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "generation_config.json",
    ):
        assert tensors[f"woq.files.{name}"].numpy().tobytes() == (llama / name).read_bytes()
    assert json.loads(tensors["woq.resolved.config.json"].numpy().tobytes())["rms_norm_eps"] == 1e-6
    assert "vocab" in json.loads(tensors["woq.resolved.tokenizer.json"].numpy().tobytes())["model"]
    assert str(llama.parent).encode() not in packed.read_bytes()


def test_the_version_1_fixture_still_opens_whole():
    """Never write the fixture again: it stands for the files that users already have."""
    path = FIXTURES / "v1.safetensors"
    assert Checkpoint(path).damaged_tensors() == []
    for name, expected in oracles.dequantized(path).items():
        np.testing.assert_array_equal(Checkpoint(path).weight(name).dequantize(), expected)
    recorded = json.loads((FIXTURES / "v1.json").read_text())  # by transformers, from the dequantized weights
    model = woqtool.load(path, compute="fp32")
    assert model.tokenizer.encode(recorded["text"]) == recorded["ids"]
    assert oracles.relative_error(model(torch.tensor([recorded["ids"]])).logits[0, -1, :16], recorded["logits"]) < 1e-4


def test_a_file_with_only_the_required_keys_opens(packed, tmp_path):
    tensors, metadata = oracles.read(packed)
    required = {key: metadata[key] for key in ("format_version", "layers", "source", "settings")}
    ids = torch.arange(9)[None]
    bare = woqtool.load(oracles.write(tmp_path / "bare.safetensors", tensors, required))
    assert torch.equal(bare(ids).logits, woqtool.load(packed)(ids).logits)


@pytest.mark.parametrize("tensor", [f"{LAYER}.weight_zero_point", "model.norm.weight", "woq.files.tokenizer.json"])
def test_one_flipped_bit_names_the_tensor(woq, packed, tmp_path, tensor):
    data = bytearray(packed.read_bytes())
    data[Checkpoint(packed).extents[tensor].offset + 5] ^= 4
    (path := tmp_path / "packed.safetensors").write_bytes(data)
    with pytest.raises(InputError, match=f"{tensor} fails its checksum"):
        woqtool.load(path)
    assert woq("inspect", path).code == 0
    result = woq("inspect", path, "--verify", "--json")
    assert (result.code, result.json["damaged"]) == (1, [tensor])


def test_a_truncated_file_names_the_first_tensor_lost(woq, packed, tmp_path):
    cut = Checkpoint(packed).extents[f"{LAYER}.weight_packed"].offset + 10
    (path := tmp_path / "packed.safetensors").write_bytes(packed.read_bytes()[:cut])
    woq("eval", "--task", "fidelity").fails(2, "truncated", f"{LAYER}.weight_packed")
    woq("inspect", path, "--verify").fails(1, "truncated")


def test_a_newer_format_asks_for_an_upgrade(woq, packed, tmp_path):
    tensors, metadata = oracles.read(packed)
    woq("inspect", oracles.write(tmp_path / "new", tensors, metadata | {"format_version": 99})).fails(
        2, "99", "Upgrade"
    )


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/b", "..\\x", "C:x", ".."])
def test_an_embedded_path_is_refused(packed, tmp_path, name):
    tensors, metadata = oracles.read(packed)
    path = oracles.write(tmp_path / "bad", tensors | {f"woq.files.{name}": torch.zeros(1, dtype=torch.uint8)}, metadata)
    with pytest.raises(InputError, match="unsafe name"):
        woqtool.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {"model.surprise": torch.zeros(3)}, "model.surprise matches nothing"),
        (lambda t: {k: v for k, v in t.items() if k != "model.norm.weight"}, "model.norm.weight is missing"),
        (lambda t: t | {"model.norm.weight": torch.zeros(5)}, r"model.norm.weight is \[5\]"),
        (lambda t: {k: v for k, v in t.items() if k != f"{LAYER}.weight_zero_point"}, "weight_zero_point is missing"),
        (lambda t: t | {f"{LAYER}.weight_shape": torch.tensor([2**40, 2**40])}, "weight_shape disagrees"),
    ],
)
def test_tensors_that_do_not_fit_fail_the_load(packed, tmp_path, change, message):
    tensors, metadata = oracles.read(packed)
    with pytest.raises(InputError, match=message):
        woqtool.load(oracles.write(tmp_path / "bad", change(tensors), metadata))


def test_huge_claims_are_refused_from_the_header(woq, packed, tmp_path):
    header, data = split(packed)
    header["model.norm.weight"]["shape"] = [2**40, 2**20]
    (tmp_path / "shape").write_bytes(join(header, data))
    woq("inspect", "shape").fails(2, "model.norm.weight")
    (tmp_path / "length").write_bytes((2**60).to_bytes(8, "little") + b"{}")
    woq("inspect", "length").fails(2, "limit")


def test_other_files_are_told_apart(woq, llama, tmp_path):
    woq("inspect", "absent.safetensors").fails(2, "does not exist", "woq quantize")
    woq("inspect", llama / "config.json").fails(2, "not a safetensors file")
    woq("inspect", shutil.copy(llama / "model.safetensors", tmp_path)).fails(2, "not a woq checkpoint")
    (tmp_path / "lfs").write_text("version https://git-lfs.github.com/spec/v1\n")
    woq("inspect", "lfs").fails(2, "git lfs pull")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)


@given(st.sampled_from(["dtype", "shape", "data_offsets"]), JSON)
def test_any_header_entry_is_read_or_refused(key, value):
    entry = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} | {key: value}
    try:
        extents, _ = read_header(io.BytesIO(join({"x": entry}, bytes(4))), "file")
    except InputError:
        return
    assert extents["x"].nbytes == 4


@given(data=st.data(), value=JSON)
def test_any_metadata_is_read_or_refused(packed, data, value):
    header, tensors = split(packed)
    metadata = json.loads(header["__metadata__"]["woq"])
    owner = data.draw(st.sampled_from([metadata, metadata["layers"][LAYER], metadata["shapes"], metadata["roles"]]))
    owner[data.draw(st.sampled_from(sorted(owner)))] = value
    path = packed.with_name("mutated")
    path.write_bytes(join(header | {"__metadata__": {"woq": json.dumps(metadata)}}, tensors))
    try:
        checkpoint = Checkpoint(path)
        weights = [checkpoint.weight(name) for name in checkpoint.layers]
    except InputError:
        return
    assert all(weight.dequantize().shape == (weight.n, weight.k) for weight in weights)
