import os
import subprocess
import sys

import pytest

from tests import oracles
from woqtool.storage.checkpoint.reader import Checkpoint


@pytest.mark.parametrize(
    "arguments", [["--help"], ["eval", "--help"], ["inspect", "CKPT", "--verify"], ["quantize", "./absent"]]
)
def test_quick_commands_import_no_torch(packed, arguments):
    arguments = [str(packed) if argument == "CKPT" else argument for argument in arguments]
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "woqtool", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == (2 if "./absent" in arguments else 0)
    assert "typer" in imported and not imported & {"torch", "transformers", "lm_eval"}


def test_a_real_process_prints_one_json_object_and_no_noise(packed, passages):
    command = [sys.executable, "-m", "woqtool", "eval", packed, "--task", "lambada_openai", "--task", "fidelity"]
    options = ["--data", f"lambada_openai={passages}", "--limit", "2", "--json"]
    result = subprocess.run([*command, *options], capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("{") and result.stdout.endswith("}\n")


def test_inspect_counts_codes_scales_and_zero_points(woq, packed, monkeypatch):
    read = Checkpoint.read
    monkeypatch.setattr(
        Checkpoint, "read", lambda self, name: read(self, name) if "resolved" in name else pytest.fail(name)
    )
    result = woq("inspect", packed, "--json").json
    assert result["bits_per_weight"] == 4 + (16 + 4) / 32
    assert result["file_bytes"] == packed.stat().st_size == sum(result["bytes"].values())
    assert len(result["layers"]) == 16
    assert "model.layers.*.mlp.up_proj" in woq("inspect", packed).out
    assert "model.layers.1.mlp.up_proj" in woq("inspect", packed, "--layers").out


def test_a_files_text_is_never_markup(woq, packed, tmp_path):
    tensors, metadata = oracles.read(packed)
    metadata["source"]["folder"] = "[/bold]:smile:\x1b[2J"
    assert "[/bold]:smile:\\x1b[2J" in woq("inspect", oracles.write(tmp_path / "a", tensors, metadata)).out


def test_errors_have_no_traceback_unless_asked_and_stay_json(woq):
    assert "Traceback" not in woq("inspect", "absent").err
    assert "Traceback" in woq("inspect", "absent", "--debug").err
    assert woq("inspect", "absent", "--json").json["exit_code"] == 2
    woq("frobnicate").fails(2, "frobnicate")
