"""The cache of panels. The oracle is the same file on an engine that repacks it in memory."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import woqtool
from tests import ggufs
from tests.engines.native.test_cpu import TOKENS
from woqtool.base.cache import Cache
from woqtool.engines.choice import load_for_generation
from woqtool.engines.native import packing
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.opening import open_model_file
from woqtool.targets.opening import open_target

OPTIONS = RuntimeOptions(engine="native", threads=2)


def logits(engine):
    return engine.logits(engine.hidden([TOKENS[:20]], [20]))


def assert_has_the_files_bits(path):
    expected = logits(open_target(path).load(OPTIONS))
    np.testing.assert_array_equal(logits(load_for_generation(open_model_file(path), OPTIONS)), expected)


def entries():
    return sorted(Cache().folder.glob("*.panels"))


@pytest.fixture
def repacks(monkeypatch):
    """Lists the files that are repacked into the cache."""
    found, write = [], packing.write_panels
    monkeypatch.setattr(packing, "write_panels", lambda *arguments: found.append(1) or write(*arguments))
    return found


@pytest.mark.parametrize("model", ["ours", "packed"])
def test_a_second_start_maps_the_panels(request, model, monkeypatch):
    assert_has_the_files_bits(path := request.getfixturevalue(model))
    expected = logits(open_target(path).load(OPTIONS))
    monkeypatch.delattr(packing, "_packed")
    monkeypatch.delattr(Cache, "entry")  # A cache that can't be written to has no locks.
    np.testing.assert_array_equal(logits(load_for_generation(open_model_file(path), OPTIONS)), expected)


def test_a_changed_file_or_another_woq_replaces_them(ours, repacks, monkeypatch):
    assert_has_the_files_bits(path := Path(ggufs.rewrite(ours, "m.gguf")))
    running, before = load_for_generation(open_model_file(path), OPTIONS), path.stat()
    earlier = logits(running)
    changed = ggufs.rewrite(ours, "other.gguf", tensors={"blk.0.ffn_up.weight": lambda rows: rows[::-1]})
    path.write_bytes(Path(changed).read_bytes())  # The size, the inode and the time of modification all stay.
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_has_the_files_bits(path)
    monkeypatch.setattr(packing, "code_id", lambda: ["another"])
    assert_has_the_files_bits(path)
    assert len(repacks) == 3 and len(entries()) == 1
    np.testing.assert_array_equal(logits(running), earlier)


def test_a_damaged_checkpoint_is_not_hidden_by_its_panels(packed):
    woqtool.Generator(path := Path(shutil.copy(packed, "m.safetensors")))
    content, extents = bytearray(path.read_bytes()), open_model_file(path).extents
    content[extents["model.layers.0.mlp.up_proj.weight_packed"].offset] ^= 1
    path.write_bytes(content)
    with pytest.raises(woqtool.InputError, match="checksum"):
        woqtool.Generator(path)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 200), st.sampled_from(["cut", "flip", "flip in the panels", "empty"]))
def test_a_damaged_entry_is_made_again(packed, back, damage):
    woqtool.Generator(packed)
    content = bytearray(entries()[0].read_bytes())
    content[back if "panels" in damage else -back] ^= 0x80
    intact = entries()[0].read_bytes()
    entries()[0].write_bytes({"cut": content[:-back], "empty": b""}.get(damage, content))
    assert_has_the_files_bits(packed)
    assert entries()[0].read_bytes() == intact


def test_they_count_towards_the_cap(ours, monkeypatch):
    woqtool.Generator(ours)
    (first,) = entries()
    monkeypatch.setenv("WOQ_CACHE_MAX_GB", f"{1.5 * first.stat().st_size / 1e9:.9f}")
    woqtool.Generator(shutil.copy(ours, "copy.gguf"))
    assert len(entries()) == 1 and not first.exists()


@pytest.mark.parametrize("trouble", ["WOQ_CACHE_MAX_GB", "No space left", "Not a directory"])
def test_a_cache_without_room_costs_only_time(woq, ours, trouble, monkeypatch):
    def fill_disk(file, stamp, groups):
        file.write(next(groups)[0].panels)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = Cache().folder
    if trouble == "WOQ_CACHE_MAX_GB":
        monkeypatch.setenv(trouble, "0.0001")
    elif trouble == "No space left":
        monkeypatch.setattr(packing, "write_panels", fill_disk)
    else:
        monkeypatch.setenv("WOQ_CACHE_DIR", str(ours))
    result = woq("generate", ours, "--prompt", "Hi", "--max-new-tokens", 1)
    assert result.code == 0 and "Each start repacks" in result.err and trouble in result.err
    assert_has_the_files_bits(ours)
    assert {path.suffix for path in folder.iterdir()} <= {".lock"}
