"""Scoring and auditing a GGUF."""

import importlib.util
import re
from pathlib import Path

import gguf
import numpy as np
import pytest

import woqtool
from tests import ggufs, tiny
from tests.engines.native.test_cpu import MODELS, save
from tests.storage.gguf.test_writer import FAMILY_CASES, TEXT, trained_tokenizer
from woqtool.audit import runtime
from woqtool.engines.interface import greedy_tokens
from woqtool.evaluation.divergence import Passage, Reference, measure
from woqtool.runtime import versions
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.gguf import tokenizer as gguf_tokenizer
from woqtool.storage.gguf.locate import open_file
from woqtool.targets.opening import open_target

ENGINES = ["torch", pytest.param("llama.cpp", marks=ggufs.needs_bindings)]
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
FAULTS = ggufs.five_faults(heads=4, kv_heads=2)


def findings(path, source, engine="torch"):
    audit = open_target(path).audit(open_target(source).model, RuntimeOptions(engine=engine))
    assert audit.gap is None
    return audit.findings


@pytest.mark.parametrize("engine", ENGINES)
def test_an_export_scores_as_its_checkpoint_does(llama, packed, passages, engine):
    woqtool.export(packed, llama.parent / f"{engine}.gguf", format="gguf")
    tasks, options = ["fidelity", "chat_fidelity", "lambada_openai"], {"limit": 6, "data": {"lambada_openai": passages}}
    result = woqtool.evaluate(llama.parent / f"{engine}.gguf", tasks, engine=engine, **options)
    expected = woqtool.evaluate(packed, tasks, compute="fp32", **options)
    assert result.runtime["engine"] == engine and re.search(r"\d+\.\d+", result.runtime["engine_version"])
    for task, metric in zip(tasks, ("kl", "kl", "perplexity"), strict=True):
        tolerance = 1e-3 if engine == "torch" else 0.06
        assert result.results[task][metric] == pytest.approx(expected.results[task][metric], rel=tolerance)


@ggufs.needs_bindings
def test_llama_cpp_generates_and_scores_long_sequences_as_the_decoded_weights_do(tmp_path):
    source = tiny.save("llama", tmp_path / "model", max_position_embeddings=2048)
    target = open_target(woqtool.quantize(source, gguf_type="F16", head_bits="none").path)
    theirs, ours = (target.load(RuntimeOptions(engine=engine)) for engine in ("llama.cpp", "torch"))
    long = tiny.tokenizer().encode(TEXT)[:1100]
    sequences, scored = [long[:9], long[:9], long, [*long[:700], 5]], [2, 9, 600, 3]
    np.testing.assert_allclose(*(x.logits(x.hidden(sequences, scored)) for x in (theirs, ours)), atol=0.02)
    assert greedy_tokens(theirs, sequences[:1], 5) == greedy_tokens(ours, sequences[:1], 5)


@ggufs.needs_bindings
@ggufs.needs_llama_cpp
def test_the_kl_is_llama_perplexitys(wide, ours):
    woqtool.quantize(wide, "float.gguf", gguf_type="F16", head_bits="none")
    Path("text").write_text(TEXT, encoding="utf-8")
    common = ("-f", "text", "-c", 128, "-b", 128, "--chunks", 8, "--no-escape", "-t", 1, "--save-all-logits", "logits")
    sides = []
    for path in ("float.gguf", ours):  # the KL that it prints is among its last lines, which are sometimes lost
        ggufs.llama_cpp("llama-perplexity", "-m", path, *common)
        sides.append(ggufs.saved_log_probabilities("logits", 8, 128, tiny.VOCABULARY))
    theirs = (np.exp(sides[0]) * (sides[0] - sides[1])).sum(-1).mean()
    windows = np.reshape(tiny.tokenizer().encode(TEXT)[: 8 * 128], (8, 128))[:, :-1].tolist()
    engine, reference = (open_target(model).load(RuntimeOptions()) for model in (ours, wide))
    found = measure("", [Passage(x, x, 63) for x in windows], engine, Reference(reference), None)
    assert found.kl.mean() == pytest.approx(theirs, rel=0.05)


@pytest.mark.parametrize("kind", [*gguf_tokenizer.SPLITTERS.values(), gguf_tokenizer.SENTENCEPIECE])
def test_a_tokenizer_is_rebuilt_from_the_keys(kind):
    tiny.build("llama", vocab_size=1000, eos_token_id=1).save_pretrained("model")
    (tokenizer := trained_tokenizer(kind)).save_pretrained("model")
    path = woqtool.quantize("model", gguf_type="Q8_0").path
    rebuilt = open_target(path).tokenizer(RuntimeOptions(engine="torch"))
    assert rebuilt.encode(TEXT) == tokenizer.encode(TEXT)
    assert rebuilt.decode(rebuilt.encode(TEXT), skip_special_tokens=True) == TEXT
    assert not findings(path, "model")


@ggufs.needs_bindings
@pytest.mark.parametrize("name", FAMILY_CASES)
def test_a_sound_file_of_each_family_has_no_finding(name, tmp_path):
    source = save(MODELS[name][0], tmp_path / "model", initializer_range=0.15, **MODELS[name][1])
    path = woqtool.quantize(source, gguf_type="Q5_1").path
    assert not findings(path, source, "llama.cpp") and not findings(ggufs.rewrite(path, "theirs.gguf"), source)


@ggufs.needs_llama_cpp
@pytest.mark.parametrize(
    "kind",
    [
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
        "Q2_K",
        "Q3_K_M",
        "Q4_K_M",
        "Q5_K_M",
        "Q6_K",
        "IQ4_NL",
        "IQ4_XS",
        "IQ3_S",
        "TQ2_0",
        "BF16",
    ],
)
def test_llama_quantizes_files_have_no_finding(wide, kind):
    woqtool.quantize(wide, "float.gguf", gguf_type="F16", head_bits="none")  # whose record llama-quantize copies
    ggufs.llama_cpp("llama-quantize", "float.gguf", "theirs.gguf", kind)
    assert not findings("theirs.gguf", wide, "llama.cpp" if importlib.util.find_spec("llama_cpp") else "torch")


@pytest.mark.parametrize("keep_record", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_file_is_named(woq, wide, ours, fault, keep_record):
    changes, stage, places = FAULTS[fault]
    ggufs.rewrite(ours, "bad.gguf", keep_record=keep_record, **changes)
    result = woq("diagnose", "bad.gguf", "--source", wide, "--engine", "torch", "--json")
    assert result.code == 1
    assert {(found["stage"], found["layer"]) for found in result.json["findings"]} == {(stage, x) for x in places}
    assert ("Q and K" in fault) == all(found["pattern"] == "qk_row_order" for found in result.json["findings"])


def one_block_garbled(rows):
    rows[9, 16:144] = np.random.default_rng(0).integers(0, 256, 128)
    return rows


def scaled(rows):
    rows[:, :4] = (rows[:, :4].copy().view(np.float16) * 1.1).view(np.uint8)
    return rows


@pytest.mark.parametrize(
    ("changes", "stage", "place"),
    [
        ({"tensors": {"blk.0.ffn_up.weight": one_block_garbled}}, "weights", "blk.0.ffn_up.weight"),
        ({"tensors": {"blk.0.attn_v.weight": scaled}}, "weights", "blk.0.attn_v.weight"),
        ({"tensors": {"blk.0.attn_v.weight": lambda rows: rows[:-1]}}, "weights", "blk.0.attn_v.weight"),
        ({"tensors": {"blk.1.ffn_norm.weight": lambda values: values + 1}}, "weights", "blk.1.ffn_norm.weight"),
        ({"tensors": {"output.weight": None}}, "weights", "output.weight"),
        (
            {"keys": {"llama.attention.layer_norm_rms_epsilon": 1e-3}},
            "config",
            "llama.attention.layer_norm_rms_epsilon",
        ),
        ({"keys": {"llama.attention.causal": False}}, "config", "llama.attention.causal"),
        ({"keys": {"tokenizer.ggml.pre": None}}, "tokenizer", "tokenizer.ggml.pre"),
        ({"keys": {"tokenizer.ggml.add_bos_token": True}}, "tokenizer", "tokenizer.ggml.add_bos_token"),
        ({"keys": {"tokenizer.ggml.eot_token_id": 260}}, "tokenizer", "tokenizer.ggml.eot_token_id"),
        ({"keys": {"tokenizer.ggml.token_type": [3] + [5] * 329}}, "tokenizer", "tokenizer.ggml.token_type"),
        ({"keys": {"tokenizer.chat_template": ENDLESS}}, "template", "tokenizer.chat_template"),
        ({"keys": {"tokenizer.ggml.eos_token_id": 7}}, "tokenizer", "tokenizer.ggml.eos_token_id"),
        ({"keys": {"tokenizer.ggml.merges": ["Ġ t"]}}, "tokenizer", "tokenizer.ggml.merges"),
        ({"keys": {"tokenizer.chat_template": "{{ messages[0].content }}"}}, "template", "tokenizer.chat_template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_smaller_faults_are_named_without_a_record(wide, ours, changes, stage, place):
    assert [(x.stage, x.layer) for x in findings(ggufs.rewrite(ours, "bad.gguf", **changes), wide)] == [(stage, place)]


def test_a_file_that_lacks_the_sources_last_added_token_is_faulty(tmp_path):
    folder = tiny.save("llama", tmp_path / "model", vocab_size=tiny.VOCABULARY + 1)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<|mark {i}|>" for i in range(tiny.VOCABULARY + 1 - len(tokenizer))], special_tokens=True)
    tokenizer.save_pretrained(folder)
    whole = woqtool.quantize(folder, gguf_type="Q8_0").path
    fields, lists = gguf.GGUFReader(whole).fields, ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")
    keys = {key: fields[key].contents()[:-1] for key in lists} | {"llama.vocab_size": None}
    tensors = dict.fromkeys(("token_embd.weight", "output.weight"), lambda rows: rows[:-1])
    assert lists[0] in [x.layer for x in findings(ggufs.rewrite(whole, "bad.gguf", keys, tensors), folder)]


@pytest.mark.parametrize("options", [{"gguf_type": "Q2_K"}, {"gguf_type": "Q5_K"}, {"bits": 2}], ids=str)
def test_calibrated_weights_are_no_fault(wide, passages, options):
    path = woqtool.quantize(wide, "made", method="gptq", calibration=passages, samples=8, seq_len=64, **options).path
    if "bits" in options:
        path = woqtool.export(path, "out.gguf", format="gguf").path
    assert not findings(path, wide)
    assert bool(findings(ggufs.rewrite(path, "theirs.gguf"), wide)) == ("bits" in options)  # int2 is no Q4_0


def test_damage_to_every_tensor_is_not_taken_for_calibration(wide, ours):
    everything = {
        name: lambda x: scaled(scaled(scaled(x))) for name, kind in ggufs.kinds(ours).items() if kind == "Q4_K"
    }
    assert len(findings(ggufs.rewrite(ours, "bad.gguf", tensors=everything), wide)) == len(everything)


def test_a_key_of_another_width_is_another_file(ours):
    data, key = ours.read_bytes(), b"llama.block_count"
    Path("signed.gguf").write_bytes(data.replace(key + b"\4", key + b"\5"))
    assert open_file(Path("signed.gguf")).digest != open_file(ours).digest


@ggufs.needs_bindings
@pytest.mark.parametrize(("tensor", "place"), [("blk.1.attn_v.weight", "blk.1"), ("blk.0.ffn_down.weight", "blk.0")])
def test_a_runtime_that_computes_otherwise_is_told_from_the_file(woq, ours, monkeypatch, tensor, place):
    """llama.cpp is given a file in which one layer is 30% too large, as if its kernel were wrong."""
    wrong = open_file(Path(ggufs.rewrite(ours, "wrong.gguf", tensors={tensor: lambda x: scaled(scaled(scaled(x)))})))
    engine = runtime.LlamaCppEngine
    monkeypatch.setattr(runtime, "LlamaCppEngine", lambda _, threads: engine(wrong, threads))
    result = woq("diagnose", ours, "--json")
    assert (result.code, [(x["stage"], x["layer"]) for x in result.json["findings"]]) == (1, [("runtime", place)])
    assert "runtime is at fault" in woq("diagnose", ours).out


@ggufs.needs_bindings
def test_a_file_that_llama_cpp_rejects_is_a_clear_error(woq, wide, ours):
    ggufs.rewrite(ours, "bad.gguf", tensors={"blk.1.attn_k.weight": None})
    woq("eval", "bad.gguf", "--task", "fidelity", "--source", wide).fails(2, "can't load", "blk.1.attn_k.weight")
    ggufs.rewrite(ours, "bad.gguf", keys={"llama.attention.head_count": 0})
    woq("eval", "bad.gguf", "--task", "fidelity", "--source", wide).fails(2, "can't load")


def test_what_is_lacking_or_misplaced_is_said(woq, wide, ours, packed, llama, monkeypatch):
    torch, task = ("--engine", "torch"), ("--task", "fidelity")
    woq("eval", ggufs.rewrite(ours, "theirs.gguf"), *task, *torch).fails(2, "--source")
    woq("eval", ours, *task, *torch, "--source", llama).fails(2, "fingerprint")
    woq("eval", ours, *task, "--engine", "transformers").fails(2, "llama.cpp, torch, native")
    woq("eval", packed, *task, "--engine", "llama.cpp").fails(2, "native, torch")
    woq("generate", packed, "--prompt", "a", "--engine", "llama.cpp").fails(2, "woq export")
    ggufs.rewrite(ours, "new.gguf", keys={"general.architecture": "novel"})
    woq("eval", "new.gguf", *task, *torch, "--source", wide).fails(2, "architecture novel")
    monkeypatch.setattr(versions.metadata, "version", lambda name: versions.metadata.distribution(f"no-{name}"))
    woq("eval", ours, *task).fails(3, "llama-cpp-python", "--engine torch")
