"""Against the real llm-compressor and auto-round, which `make test-peers` installs in an environment of their own."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import woqtool
from tests import oracles, tiny
from tests.formats.test_import import assert_values
from woqtool.storage.checkpoint.reader import Checkpoint

pytestmark = pytest.mark.peers
OURS = [(bits, scheme) for bits in (2, 3, 4, 8) for scheme in ("sym", "asym")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peers")
    model = tiny.build("llama", hidden_size=128, intermediate_size=192).requires_grad_(False)
    tiny.save(model, folder / "model")
    model.model.layers[0].mlp.up_proj.weight[0].abs_()  # zero points of 0
    tiny.save(model, folder / "sided")
    for bits, scheme in OURS:
        path = woqtool.quantize(
            folder / "sided", folder / f"{bits}{scheme}", bits=bits, scheme=scheme, head_bits="none"
        ).path
        woqtool.export(path, folder / f"ours-{bits}{scheme}", format="gptq")
    command = [os.environ["WOQ_PEERS_PYTHON"], "-P", Path(__file__).with_name("peers.py"), folder / "model", folder]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.mark.parametrize(("bits", "scheme"), OURS)
def test_auto_round_reads_our_gptq_exactly(folder, bits, scheme):
    theirs, ours = torch.load(folder / f"ours-{bits}{scheme}.pt"), oracles.dequantized(folder / f"{bits}{scheme}")
    assert theirs.keys() == ours.keys() and all(torch.equal(theirs[name], ours[name]) for name in ours)


@pytest.mark.parametrize("name", ["llmc4", "llmc3", "auto_gptq", "auto_round", "auto_awq"])
def test_their_checkpoints_import_exactly_and_raise_no_alarm(woq, folder, name):
    path, theirs = woqtool.import_checkpoint(folder / f"theirs-{name}").path, torch.load(folder / f"theirs-{name}.pt")
    if name == "auto_awq":
        for layer, values in theirs.items():
            np.testing.assert_allclose(Checkpoint(path).weight(layer).dequantize(), values, rtol=2**-10)
    else:
        assert_values(path, theirs)
    assert woq("diagnose", "--source", folder / "model", "--json").json["findings"] == []
