"""One checker for every family's GGUF. The oracles are llama.cpp's converter, llama.cpp itself, and transformers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import woqtool
from tests import families, ggufs, oracles, tiny
from tests.engines.native.test_cpu import TOKENS
from tests.storage.gguf.test_writer import TEXT
from woqtool.audit.gguf.audit import GgufAuditor
from woqtool.audit.gguf.keys import config_findings
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.gguf.locate import open_file
from woqtool.targets.opening import open_target

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
# llama.cpp takes LongRoPE's second factors by the size of its context, which is 512 at least.
CHANGES = {"phi-4-mini": {"original_max_position_embeddings": 512, "max_position_embeddings": 2048}}
CHANGES["gpt-oss"] = families.PUBLISHED_GPT_OSS

pytestmark = pytest.mark.parametrize("name", families.MODELS)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("families")
    return {
        name: families.save(name, parent / f"model{i}", **CHANGES.get(name, {}))
        for i, name in enumerate(families.MODELS)
    }


@pytest.fixture(scope="module")
def converted(folders):
    if not SOURCE:
        pytest.skip("needs llama.cpp's source: set LLAMA_CPP_SOURCE")
    subprocess.run(
        [sys.executable, Path(families.__file__).with_name("convert.py"), SOURCE, *folders.values()], check=True
    )


def logits(path, engine, tokens=TOKENS):
    loaded = open_target(path).load(RuntimeOptions(engine=engine, compute="fp32"))
    return loaded.logits(loaded.hidden([tokens], [len(tokens)]))


@pytest.mark.peers
def test_it_has_the_converters_tensors_and_keys(folders, converted, name):
    ours = open_file(woqtool.quantize(folders[name], gguf_type="F16", head_bits="none").path)
    theirs, source = open_file(folders[name].with_suffix(".theirs")), open_target(folders[name]).model
    assert ours.architecture == theirs.architecture and ours.tensors.keys() == theirs.tensors.keys()
    for tensor in theirs.tensors:
        np.testing.assert_allclose(ours.decode(tensor), theirs.decode(tensor), rtol=1e-3, atol=1e-7, err_msg=tensor)
    assert config_findings(theirs, source.assets) == config_findings(ours, source.assets) == []
    assert GgufAuditor(theirs, source, RuntimeOptions()).weight_findings() == []


@pytest.mark.parametrize("engine", ["torch", "native", pytest.param("llama.cpp", marks=ggufs.needs_bindings)])
def test_its_logits_are_transformers(folders, name, engine):
    path = woqtool.quantize(folders[name], gguf_type="F16", head_bits="none").path
    model = families.auto_class(name).from_pretrained(folders[name]).requires_grad_(False)
    for tokens in (TOKENS, TOKENS * 2) if name in CHANGES else (TOKENS,):
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
        errors = np.linalg.norm(logits(path, engine, tokens) - expected, axis=1) / np.linalg.norm(expected, axis=1)
        # llama.cpp rounds to fp16, by which the odd token goes to another expert.
        assert errors.max() < 2e-4 if engine != "llama.cpp" else np.median(errors) < 0.01
    assert open_target(path).tokenizer(RuntimeOptions(engine=engine)).encode(TEXT) == tiny.tokenizer().encode(TEXT)


def test_an_export_has_its_checkpoints_values(folders, name):
    path = woqtool.quantize(folders[name]).path
    assert woqtool.export(path, "out.gguf", format="gguf").exact
    model = oracles.dequantized_model(folders[name], path, families.auto_class(name))
    expected = model(torch.tensor([TOKENS[:60]]), use_cache=False).logits[0]
    assert oracles.relative_error(logits("out.gguf", "torch", TOKENS[:60]), expected) < 1e-4


@pytest.mark.peers
@ggufs.needs_bindings
def test_a_calibrated_file_of_a_given_size_is_diagnosed_as_sound(woq, folders, passages, name):
    size = woqtool.quantize(folders[name], gguf_type="Q5_0", dry_run=True).file_bytes
    text = {"calibration": passages, "samples": 6, "seq_len": 64}
    result = woqtool.quantize(folders[name], gguf_type="auto", target_size=size, method="gptq", **text)
    assert 0.98 * size < result.path.stat().st_size == result.file_bytes <= size
    diagnosis = woq("diagnose", result.path, "--source", folders[name], "--json").json
    assert (diagnosis["findings"], diagnosis["gap"]) == ([], None) and diagnosis["ranking"]
