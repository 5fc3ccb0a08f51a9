"""Every part of a file is covered by a check."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import oracles
from woqtool.base.errors import InputError
from woqtool.storage.checkpoint.reader import Checkpoint


def assert_named_as_damaged(woq, path):
    woq("inspect", path, "--verify").fails(1, "damaged")
    for name in ("gguf", "compressed-tensors"):
        woq("export", path, "--format", name, "-o", "out").fails(2, "damaged")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"BF16"', b'"F16" '),
        (b'"F32"', b'"I32"'),
        (b'\\"rtn\\"', b'\\"rtm\\"'),
        (b"header_checksum", b"header_checksun"),
    ],
)
def test_a_changed_header(woq, packed, old, new):
    Path("changed").write_bytes(packed.read_bytes().replace(old, new, 1))
    assert_named_as_damaged(woq, "changed")


@settings(max_examples=400)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7))
def test_no_flipped_bit_of_the_header_goes_unnoticed(packed, tmp_path_factory, where, bit):
    data = bytearray(packed.read_bytes())
    data[int(where * (8 + int.from_bytes(data[:8], "little")))] ^= 1 << bit
    (path := tmp_path_factory.getbasetemp() / "flipped").write_bytes(data)
    with pytest.raises(InputError):
        Checkpoint(path).verify()


def test_an_older_file_whose_scales_changed_type(woq, packed, tmp_path):
    older = oracles.write(tmp_path / "older", *oracles.read(packed))
    assert woq("inspect", older, "--verify").code == 0
    older.write_bytes(older.read_bytes().replace(b'"BF16"', b'"F16" ', 1))
    assert_named_as_damaged(woq, older)


@pytest.mark.parametrize("name", ["woq.files.config.json", "woq.resolved.config.json"])
@pytest.mark.parametrize("change", [{"intermediate_size": 128}, {"num_hidden_layers": 3}, {"num_key_value_heads": 4}])
def test_a_config_that_disagrees_with_the_tensors(woq, packed, tmp_path, name, change):
    tensors, metadata = oracles.read(packed)
    config = json.dumps(json.loads(tensors[name].numpy().tobytes()) | change).encode()
    tensors[name] = torch.frombuffer(bytearray(config), dtype=torch.uint8)
    assert_named_as_damaged(woq, oracles.write(tmp_path / "changed", tensors, metadata))
