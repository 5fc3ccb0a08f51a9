"""A plausible mistake gets a message that names the way out, and the way out works."""

import io
import pickle
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import woqtool
from tests import tiny


@pytest.mark.parametrize("format", ["gptq", "awq", "compressed-tensors"])
def test_the_advice_for_another_programs_model_works(woq, packed, format):
    woqtool.export(packed, "their model", format=format)
    commands = set()
    for arguments in (
        ["quantize", "their model"],
        ["eval", "their model/model.safetensors", "--task", "fidelity"],
        ["generate", "their model", "--prompt", "a"],
    ):
        (result := woq(*arguments)).fails(2)
        commands.add(re.search("`woq (.*?)`", result.err)[1])
    assert len(commands) == 1 and woq(*shlex.split(commands.pop())).code == 0


def test_gguf_is_named_wherever_it_is_given(woq, llama, packed):
    woqtool.export(packed, "folder/model.gguf", format="gguf")
    for given in ("folder/model.gguf", "folder"):
        for command in (["quantize"], ["import"]):
            woq(*command, given).fails(2, "is GGUF", "--gguf-type")
    woq("quantize", "owner/model-GGUF:Q4_K_M").fails(2, "is GGUF")
    assert "woq export --format gguf -o x.GGUF" in woq("quantize", llama, "-o", "x.GGUF").err


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda m, p: woqtool.quantize(tiny.build("llama")), "model of quantize must be"),
        (lambda m, p: woqtool.quantize(m, groupsize=32), "group_size"),
        (lambda m, p: woqtool.quantize(m, "a", 4), "keyword"),
        (lambda m, p: woqtool.quantize(m, skip=[3]), "skip"),
        (lambda m, p: woqtool.evaluate(p, task="fidelity"), "tasks"),
        (lambda m, p: woqtool.evaluate(woqtool.load(p), "fidelity"), "model of evaluate"),
        (lambda m, p: woqtool.export(p, "out"), "format"),
        (lambda m, p: woqtool.run_recipe({"model": "a"}), "path"),
        (lambda m, p: woqtool.Generator(None), "path"),
        (lambda m, p: woqtool.Generator(p).generate("a", max_tokens=3), "max_new_tokens"),
        (lambda m, p: woqtool.Generator(p).generate("a", max_new_tokens=None), "max-new-tokens"),
        (lambda m, p: woqtool.Generator(p).generate("a", temperature="1"), "temperature"),
        (lambda m, p: woqtool.Generator(p).generate("a", stop=[7]), "stop"),
        (lambda m, p: woqtool.Generator(p).generate(["a", "b"]), "generate_batch"),
        (lambda m, p: woqtool.Generator(p).generate(None), "A prompt is"),
        (lambda m, p: woqtool.Generator(p).generate_batch([{"role": "user", "content": "a"}]), "A prompt is"),
        (lambda m, p: woqtool.Generator(p).generate([{"role": "user", "content": [{"image": "a"}]}]), "only text"),
    ],
)
def test_a_wrong_call(llama, packed, call, phrase):
    with pytest.raises(woqtool.InputError, match=phrase):
        call(llama, packed)


def test_no_part_of_a_loaded_model_is_saved_without_its_weights(packed):
    model = woqtool.load(packed)
    block = model.model.layers[0]
    for save in (
        lambda: model.save_pretrained("saved"),
        lambda: model.model.save_pretrained("saved"),
        model.state_dict,
        block.mlp.state_dict,
        model.model.embed_tokens.state_dict,
        lambda: torch.save(block.mlp.up_proj, io.BytesIO()),
        lambda: pickle.dumps(block.mlp.up_proj.weight),
    ):
        with pytest.raises(woqtool.InputError, match="woq export"):
            save()
    assert not Path("saved").exists() and list(block.input_layernorm.state_dict()) == ["weight"]


def test_the_api_prints_no_log_of_lm_eval(packed, passages):
    script = f"import woqtool; woqtool.evaluate({str(packed)!r}, 'lambada_openai', data={str(passages)!r}, limit=2)"
    script = f"import logging; logging.basicConfig(level=logging.INFO); {script}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "lm_eval" not in done.stderr and not done.stdout


def test_piped_tables_fit_100_columns_and_keep_names_whole(woq, llama, packed):
    evaluate = ["eval", packed, "--task", "fidelity", "--limit", 2, "--baseline", llama]
    for arguments in (
        ["inspect", packed, "--layers"],
        ["quantize", llama, "--dry-run"],
        ["diagnose", packed],
        evaluate,
    ):
        lines = [line for line in woq(*arguments).out.splitlines() if str(llama.parent) not in line]
        assert max(map(len, lines)) <= 100
    assert "model.layers.1.self_attn.q_proj " in woq("inspect", packed, "--layers").out


def test_what_is_far_too_long_is_refused_without_tokenizing_it_all(woq, packed, monkeypatch):
    from woqtool.evaluation.fidelity import default_text, make_windows
    from woqtool.tokenization.embedded import EmbeddedTokenizer

    lengths, encode = [], EmbeddedTokenizer.encode
    monkeypatch.setattr(
        EmbeddedTokenizer, "encode", lambda s, text, **o: lengths.append(len(text)) or encode(s, text, **o)
    )
    generator, text = woqtool.Generator(packed), default_text() * 500
    with pytest.raises(woqtool.InputError, match="Shorten it"):
        generator.generate(text)
    with pytest.raises(woqtool.InputError, match="2,000,000 tokens"):
        make_windows(text, generator._engine.tokenizer, 256, None)
    assert sum(lengths) < len(text) / 100
    Path("r.yaml").write_text("gates: [" + "a," * 490_000 + "]")
    woq("run", "r.yaml").fails(2, "100,000 values")
