import errno
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

import woqtool
from tests import oracles, tiny
from woqtool.runtime.hardware import usable_isas
from woqtool.storage import safetensors as container
from woqtool.storage.safetensors import TensorWriter


def test_the_bytes_depend_on_neither_isa_nor_threads_nor_chunks(llama, monkeypatch):
    expected = woqtool.quantize(llama, bits=3, head_bits=3).path.read_bytes()
    monkeypatch.setattr(container, "CHUNK_ELEMENTS", 1)
    for threads, isa in enumerate(usable_isas(), 1):
        assert (
            woqtool.quantize(llama, bits=3, head_bits=3, force=True, isa=isa, threads=threads).path.read_bytes()
            == expected
        )


def test_no_read_is_larger_than_a_chunk(llama, monkeypatch):
    sizes, read = [], container.Extent.read
    monkeypatch.setattr(container, "CHUNK_ELEMENTS", 32 * 160)
    monkeypatch.setattr(container.Extent, "read", lambda *a: sizes.append((array := read(*a)).size) or array)
    woqtool.quantize(llama)
    assert max(sizes) == 32 * 160


def test_the_summary_gives_sizes_and_a_next_command_that_works(woq, llama, tmp_path):
    planned = woq("quantize", llama, "--scheme", "SYM", "--dry-run")
    assert "model.layers.*.mlp.down_proj" in planned.out
    assert not list(tmp_path.iterdir())
    out = woq("quantize", llama, "--scheme", "sym", "-o", "new/deep folder/a.safetensors").out
    size = f"{(tmp_path / 'new/deep folder/a.safetensors').stat().st_size:,} bytes"
    assert size in out and size in planned.out
    assert "4.500" in out
    assert woq(*shlex.split(out.partition("Next: woq ")[2]), "--limit", 1).code == 0


def test_a_number_is_honoured_with_a_short_last_group(tmp_path):
    folder = tiny.save("llama", tmp_path / "model", intermediate_size=576)
    for group_size, expected, groups in ((128, 128, 5), ("auto", 64, 9), ("channel", 576, 1)):
        tensors, metadata = oracles.read(woqtool.quantize(folder, group_size=group_size, force=True).path)
        assert metadata["layers"]["model.layers.0.mlp.down_proj"]["group_size"] == expected
        assert tensors["model.layers.0.mlp.down_proj.weight_scale"].shape == (96, groups)


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (["--bits", "5"], ["--bits", "2, 3, 4, 8"]),
        (["--bits", "four"], ["--bits"]),
        (["--group-size", "48"], ["multiple of 32"]),
        (["--group-size", "-1"], ["channel"]),
        (["--scheme", "nf4"], ["asym, sym"]),
        (["--head-bits", "16"], ["none"]),
        (["--threads", "0"], ["--threads"]),
        (["--bitz", "4"], ["--bitz", "--help"]),
        (["--revision", "main"], ["is a folder"]),
        (["--skip", "*.q_prj"], ["matches no", "self_attn.q_proj"]),
        (["--skip", "*"], ["nothing to quantize"]),
        (["-o", "."], ["is a folder", "-o packed.safetensors"]),
    ],
)
def test_bad_options_are_refused(woq, llama, tmp_path, arguments, phrases):
    woq("quantize", llama, *arguments).fails(2, *phrases)
    assert not list(tmp_path.iterdir())


def test_an_output_is_replaced_only_by_force_and_an_input_never(woq, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (output := tmp_path / "packed.safetensors").write_text("precious")
    woq("quantize", folder).fails(2, "--force", "-o packed-2.safetensors")
    woq("quantize", folder, "-o", "packed.safetensors/x").fails(2, "not a writable folder")
    assert output.read_text() == "precious"
    (tmp_path / "link").symlink_to(folder / "model.safetensors")
    for path in (folder / "model.safetensors", folder / "config.json", "link", "model/../model/model.safetensors"):
        woq("quantize", folder, "-o", path, "--force").fails(2, "model's own files", "-o ")
    assert woq("quantize", folder, "--force").code == 0
    assert woq("quantize", folder, "-o", folder / "packed.safetensors").code == 0
    assert (folder / "packed.safetensors").read_bytes() == output.read_bytes()


@pytest.mark.parametrize(("failure", "code"), [(OSError(errno.ENOSPC, "No space left"), 3), (KeyboardInterrupt(), 130)])
def test_a_failure_leaves_the_older_file_and_nothing_else(woq, llama, tmp_path, monkeypatch, failure, code):
    def fail(*_):
        raise failure

    (output := tmp_path / "packed.safetensors").write_text("older")
    monkeypatch.setattr(TensorWriter, "append", fail)
    assert woq("quantize", llama, "--force").code == code
    assert list(tmp_path.iterdir()) == [output]
    assert output.read_text() == "older"


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGKILL")
def test_after_kill_9_the_older_file_survives_and_the_next_run_tidies_up(llama, tmp_path):
    (output := tmp_path / "packed.safetensors").write_text("older")
    dying = (
        "import os, pathlib, woqtool.base.files\n"
        "with woqtool.base.files.atomic_write(pathlib.Path('packed.safetensors')) as file:\n"
        "    file.write(b'half'), file.flush(), os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", dying]).returncode == -signal.SIGKILL
    assert output.read_text() == "older"
    assert len(list(tmp_path.iterdir())) == 2
    woqtool.quantize(llama, force=True)
    assert list(tmp_path.iterdir()) == [output]
    (plain := tmp_path / "plain").touch()
    assert output.stat().st_mode == plain.stat().st_mode
