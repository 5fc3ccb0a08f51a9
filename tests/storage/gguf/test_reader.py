import io
import shutil
import struct
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import woqtool
from tests import ggufs
from woqtool.storage.gguf.header import read_header
from woqtool.storage.gguf.locate import open_file


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def tensor(name, shape, kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def test_it_reads_what_the_gguf_package_reads(ours):
    file, reader = open_file(ours), gguf.GGUFReader(ours)
    assert file.keys == {name: field.contents() for name, field in reader.fields.items() if name[:5] != "GGUF."}
    for name, values in ggufs.decoded(ours).items():
        np.testing.assert_array_equal(file.decode(name), values)
    np.testing.assert_array_equal(file.decode("output.weight", slice(7, 9)), ggufs.decoded(ours)["output.weight"][7:9])


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (b"", "doesn't start"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
        (header(version=1), "version 1"),
        (header(version=3 << 24), "big-endian"),
        (header(tensors=2**60), "limit of 100,000"),
        (header(keys=2**60), "limit of 10,000"),
        (header(keys=1) + struct.pack("<Q", 2**62), "ends within"),
        (header(keys=1) + string(b"a") + struct.pack("<IIQ", 9, 8, 2**40), "limit of 4,000,000"),
        (header(keys=1) + string(b"a") + struct.pack("<IIQ", 9, 9, 1), "no type"),
        (header(keys=2) + 2 * (string(b"a") + struct.pack("<IB", 0, 1)), "twice"),
        (header(keys=1) + string(b"general.alignment") + struct.pack("<II", 4, 0), "alignment"),
        (header(tensors=1) + tensor(b"a", [2**62, 2**62]), "shape"),
        (header(tensors=1) + tensor(b"a", [2**20, 2**20]), "truncated"),
        (header(tensors=1) + tensor(b"a", [1] * 5), "dimensions"),
        (header(tensors=1) + tensor(b"a", [33], kind=2) + bytes(99), "can't hold"),
        (header(tensors=2) + tensor(b"a", [16]) + tensor(b"b", [8], offset=32) + bytes(200), "out of its place"),
        (header(), "no language model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hostile_file_is_refused_by_every_command(woq, llama, data, phrase):
    Path("bad.gguf").write_bytes(data)
    scoring = (["diagnose", "--source", llama], ["eval", "--task", "fidelity", "--source", llama])
    for command in (["inspect"], ["chat"], *scoring):
        woq(*command, "bad.gguf").fails(2, phrase)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 12_000), st.integers(0, 255)), min_size=1, max_size=3), st.booleans())
def test_no_damage_to_a_header_gives_another_error(ours, changes, cut):
    data = bytearray(ours.read_bytes())
    for place, value in changes:
        data[place] = value
    with suppress(woqtool.InputError):
        _, tensors, size = read_header(io.BytesIO(data[: 50 * changes[0][0]] if cut else data), "it")
        assert all(x.offset + x.nbytes <= size for x in tensors)


def test_inspect_and_verify(woq, ours):
    shutil.copy(ours, "é blob")  # as Ollama names them: without an ending
    summary = woq("inspect", "é blob", "--verify", "--json").json
    assert summary["verified"] and summary["file_bytes"] == ours.stat().st_size and summary["bits_per_weight"] == 4.5
    assert summary["layers"]["blk.0.attn_q.weight"]["type"] == "Q4_K" and summary["source"]["folder"] == "wide"
    name = "blk.0.ffn_up.weight"
    ggufs.rewrite(ours, "changed.gguf", tensors={name: ggufs.one_row_lost}, keep_record=True)
    ggufs.rewrite(ours, "theirs.gguf", tensors={name: lambda rows: np.full_like(rows, 255)})
    for path in ("changed.gguf", "theirs.gguf"):
        result = woq("inspect", path, "--verify", "--json")
        assert (result.code, result.json["damaged"]) == (1, [name])
    Path("cut.gguf").write_bytes(ours.read_bytes()[:-100])
    woq("inspect", "cut.gguf", "--verify").fails(1, "truncated")


def test_a_tensor_of_an_unknown_type_may_have_fewer_bytes_than_rows(woq):
    architecture = string(b"general.architecture") + struct.pack("<I", 8) + string(b"llama")
    start = header(tensors=1, keys=1) + architecture + tensor(b"token_embd.weight", [32, 1000], kind=999)
    Path("new.gguf").write_bytes(start.ljust(256, b"\0"))
    assert woq("inspect", "new.gguf", "--verify", "--json").json["damaged"] == []


def test_a_split_file_is_read_whole_from_its_first_part(woq, ours):
    Path("parts").mkdir()
    ggufs.rewrite(ours, "parts/m.gguf", split_max_tensors=12)
    first, second = sorted(Path("parts").iterdir())
    expected = woq("inspect", ours, "--json").json["parameters"]
    assert [woq("inspect", path, "--json").json["parameters"] for path in (first, "parts")] == [expected] * 2
    woq("inspect", second).fails(2, "Give the first")
    second.unlink()
    woq("inspect", first).fails(2, second.name)
