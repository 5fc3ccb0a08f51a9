import itertools

import numpy as np
import pytest
import torch

import woqtool
from tests import oracles, tiny
from woqtool.engines.choice import load_checkpoint_engine
from woqtool.families import rope
from woqtool.runtime.hardware import usable_isas
from woqtool.runtime.options import COMPUTES, RuntimeOptions
from woqtool.storage.checkpoint.reader import Checkpoint

LENGTH = 300  # more than a chunk of rows, and than two chunks of keys
TOKENS = np.random.default_rng(0).integers(1, tiny.VOCABULARY, LENGTH).tolist()
ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 80}
WINDOWED = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
MODELS = {
    "llama": ("llama", {}),
    "llama, tied, one KV head, biases": (
        "llama",
        {"tie_word_embeddings": True, "num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
    ),
    "llama, odd sizes, exact GELU": (
        "llama",
        {"hidden_size": 72, "intermediate_size": 101, "head_dim": 10, "hidden_act": "gelu"},
    ),
    "llama 3": (
        "llama",
        {"rope_parameters": ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "linear RoPE": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral, sliding window": ("mistral", {"sliding_window": 140}),
    "qwen2, sliding window in one layer": ("qwen2", WINDOWED),
    "qwen2, YaRN": ("qwen2", {"rope_parameters": ROPE | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", {}),
    "qwen3, biases and a window": ("qwen3", WINDOWED | {"attention_bias": True}),
    "gpt2": ("gpt2", {}),
    "gpt2, scaled by layer": (
        "gpt2",
        {
            "scale_attn_by_inverse_layer_idx": True,
            "scale_attn_weights": False,
            "n_inner": 50,
            "tie_word_embeddings": False,
        },
    ),
    "opt": ("opt", {}),
    "opt, as 350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 64}),
    "opt, bare": (
        "opt",
        {"enable_bias": False, "layer_norm_elementwise_affine": False, "_remove_final_layer_norm": True},
    ),
}


def save(family, folder, **changes):
    return tiny.save(
        family, folder, **{"n_positions" if family == "gpt2" else "max_position_embeddings": 320} | changes
    )


def native(path, **options):
    return load_checkpoint_engine(Checkpoint(path), RuntimeOptions(engine="native", **options))


def in_pieces(engine, sizes):
    cache, done, hidden = engine.decoder.new_cache(LENGTH), 0, []
    sizes = itertools.cycle(sizes)
    while piece := TOKENS[done : done + next(sizes)]:
        hidden.append(engine.forward([(cache, piece, len(piece))]))
        done += len(piece)
    return engine.logits(np.concatenate(hidden))


@pytest.fixture(scope="module")
def long_llama(tmp_path_factory):
    folder = save("llama", tmp_path_factory.mktemp("long") / "model")
    return woqtool.quantize(folder, folder.parent / "packed.safetensors").path


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers_whole_chunked_and_token_by_token(name, tmp_path):
    folder = save(MODELS[name][0], tmp_path / "model", **MODELS[name][1])
    path = woqtool.quantize(folder).path
    expected = oracles.dequantized_model(folder, path)(torch.tensor([TOKENS])).logits[0]
    for isa in usable_isas():
        engine = native(path, compute="fp32", isa=isa)
        for sizes in ([LENGTH], [7, 130, 1], [1]):
            assert oracles.relative_error(in_pieces(engine, sizes), expected) < 1e-4


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32), ("opt", torch.float16)]
)
def test_mixed_widths_and_float_layers(family, dtype, tmp_path):
    folder = tiny.save(tiny.build(family).to(dtype), tmp_path / "model")
    skip = "*.0.*.c_fc" if family == "gpt2" else "*.0.*.k_proj"
    files = [
        oracles.read(woqtool.quantize(folder, bits=b, scheme=s, skip=skip, head_bits="none", force=True).path)
        for b, s in [(2, "asym"), (3, "sym"), (8, "asym")]
    ]
    tensors, metadata = files[0]
    for name, (other, other_metadata) in zip(list(metadata["layers"]), itertools.cycle(files)):
        metadata["layers"][name] = other_metadata["layers"][name]
        tensors = {k: v for k, v in tensors.items() if not k.startswith(f"{name}.")} | {
            k: v for k, v in other.items() if k.startswith(f"{name}.")
        }
    path = oracles.write(tmp_path / "mixed", tensors, metadata)
    expected = oracles.dequantized_model(folder, path)(torch.tensor([TOKENS[:70]])).logits[0]
    engine = native(path, compute="fp32")
    assert oracles.relative_error(engine.logits(engine.hidden([TOKENS[:70]], [70])), expected) < 1e-4


@pytest.mark.parametrize("compute", COMPUTES)
def test_a_sequence_depends_on_neither_batch_nor_chunks_nor_threads(long_llama, compute):
    engine = native(long_llama, compute=compute, threads=1)
    alone = in_pieces(engine, [LENGTH])
    assert oracles.relative_error(alone, in_pieces(native(long_llama, compute="fp32"), [LENGTH])) < 0.1
    np.testing.assert_array_equal(in_pieces(native(long_llama, compute=compute, threads=5), [1]), alone)
    batch = engine.logits(
        native(long_llama, compute=compute, threads=3).hidden([TOKENS[:9][::-1], TOKENS, TOKENS[:140]], [2, 5, 1])
    )
    np.testing.assert_array_equal(batch[2:], alone[[*range(295, 300), 139]])


def test_an_int8_kv_cache_is_near_fp32_and_the_same_however_it_is_filled(woq, long_llama):
    exact, engine = (native(long_llama, compute="fp32", kv_dtype=kind) for kind in ("fp32", "int8"))
    whole = in_pieces(engine, [LENGTH])
    assert 1e-4 < oracles.relative_error(whole, in_pieces(exact, [LENGTH])) < 0.03
    assert engine.cache_bytes(LENGTH) < exact.cache_bytes(LENGTH) / 3
    for isa in usable_isas():
        other = native(long_llama, compute="fp32", kv_dtype="int8", isa=isa, threads=3)
        np.testing.assert_array_equal(in_pieces(other, [7, 130, 1]), whole)
    command = ("generate", long_llama, "--prompt", "a", "--max-new-tokens", 2, "--kv-dtype", "int8")
    assert woq(*command, "--json").json["runtime"]["kv_dtype"] == "int8"
    woq(*command, "--engine", "torch").fails(2, "--kv-dtype")


def test_choices_compute_their_context_once(long_llama, monkeypatch):
    engine = native(long_llama)
    choices = [TOKENS[:100], TOKENS[:100] + [5, 6], TOKENS[:100] + [7], TOKENS[50:80]]  # noqa: RUF005
    scored = [1, 3, 2, 4]
    apart = np.concatenate([engine.hidden([choice], [count]) for choice, count in zip(choices, scored, strict=True)])
    fed, forward = [], engine.forward
    monkeypatch.setattr(
        engine, "forward", lambda requests: fed.extend(len(r[1]) for r in requests) or forward(requests)
    )
    np.testing.assert_array_equal(engine.hidden(choices, scored), apart)
    assert sum(fed) == 100 + 2 + 1 + 30


@pytest.mark.parametrize(
    ("family", "changes", "feature"),
    [
        ("gemma2", {}, "model type gemma2"),
        ("llama", {"hidden_act": "mish"}, "activation mish"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
    ],
)
def test_auto_names_the_feature_that_sends_a_model_to_torch(woq, tmp_path, family, changes, feature):
    woqtool.quantize(tiny.save(family, tmp_path / "model", **changes))
    result = woq("generate", "--prompt", "The", "--max-new-tokens", 2, "--json")
    assert result.json["runtime"]["engine"] == "torch" and feature in result.err
    woq("generate", "--prompt", "The", "--engine", "native").fails(2, feature, "--engine torch")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"model.surprise": torch.zeros(3)}, "model.surprise"),
        ({"model.layers.0.mlp.up_proj.bias": torch.zeros(160)}, "up_proj.bias"),
        ({"model.norm.weight": torch.zeros(5)}, "final norm"),
        ({"model.layers.1.input_layernorm.weight": torch.zeros(96, 2)}, "doesn't fit"),
    ],
)
def test_tensors_that_do_not_fit_fail_the_load(woq, packed, tmp_path, change, phrase):
    tensors, metadata = oracles.read(packed)
    woq("generate", oracles.write(tmp_path / "bad", tensors | change, metadata), "--prompt", "The").fails(2, phrase)


def test_the_decoder_refuses_what_would_leave_its_buffers(packed):
    engine = native(packed)
    cache = engine.decoder.new_cache(4)
    for requests in (
        [(cache, [1] * 5, 1)],
        [(cache, [tiny.VOCABULARY], 1)],
        [(cache, [-1], 1)],
        [(cache, [1], 2)],
        [(cache, [1], 1)] * 2,
    ):
        with pytest.raises(ValueError):
            engine.forward(requests)
    assert cache.length == 0


def test_diagnose_finds_a_fault_in_rope(woq, llama, tmp_path, monkeypatch):
    woqtool.quantize(llama)
    assert woq("diagnose", "--source", llama, "--json").json["runtime"]["engine"] == "native"
    healthy = rope.frequencies
    monkeypatch.setattr(rope, "frequencies", lambda *arguments: ([1.1 * f for f in healthy(*arguments)[0]], 1.0))
    result = woq("diagnose", "--source", llama, "--json")
    assert [(f["layer"], f["stage"]) for f in result.json["findings"]] == [
        (f"model.layers.{i}.self_attn", "kernel") for i in (0, 1)
    ]
    assert woq("diagnose", "--source", llama, "--engine", "torch").code == 0


@pytest.mark.parametrize("name", ["gpt2", "opt, as 350m", "qwen3, biases and a window"])
def test_diagnose_finds_nothing_in_the_other_families(woq, name, tmp_path):
    woqtool.quantize(save(MODELS[name][0], tmp_path / "model", **MODELS[name][1]))
    for compute in ("auto", "fp32"):
        assert woq("diagnose", "--engine", "native", "--compute", compute, "--json").json["findings"] == []
