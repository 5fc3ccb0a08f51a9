"""The oracle is PEFT's own model, unmerged, as it ran in training."""

import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import woqtool
from tests import oracles, tiny
from woqtool.engines.torch.loading import load_float
from woqtool.locations.locate import locate
from woqtool.sources.source import SourceModel
from woqtool.sources.stored import StoredTensor

IDS = torch.arange(3, 40)[None]
ATTENTION = ["q_proj", "v_proj"]
TIED = {"tie_word_embeddings": True}


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ATTENTION, "task_type": "CAUSAL_LM"} | options)


def fine_tune(base, config, folder="adapter", vocabulary=None, **saving):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    torch.manual_seed(1)
    model = peft.get_peft_model(model, copy.deepcopy(config)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder, **saving)
    return model


def assert_computes_the_same(model, location, base):
    with torch.no_grad():
        expected = model(IDS).logits
        plain = transformers.AutoModelForCausalLM.from_pretrained(base)(IDS).logits
        assert expected.shape != plain.shape or (expected - plain).abs().max() > 3e-3
        for streamed in (False, True):
            found = load_float(SourceModel(location), streamed)(IDS).logits
            torch.testing.assert_close(found, expected, atol=3e-4, rtol=1e-3)


LORAS = {
    "plain": ("llama", {}, lora()),
    "every linear, rsLoRA, patterns": (
        "llama",
        {},
        lora(target_modules="all-linear", use_rslora=True, rank_pattern={"k_proj": 2}, alpha_pattern={"up_proj": 3}),
    ),
    "DoRA": ("llama", {}, lora(use_dora=True)),
    "PiSSA": ("llama", {}, lora(init_lora_weights="pissa")),
    "OLoRA": ("llama", {}, lora(init_lora_weights="olora")),
    "one layer": ("llama", {}, lora(layers_to_transform=[1])),
    "biases": ("qwen2", {}, lora(bias="all", lora_bias=True)),
    "Conv1D": ("gpt2", {}, lora(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)),
    "whole modules": ("llama", {}, lora(modules_to_save=["lm_head", "norm", "down_proj"])),
    "whole ends, tied": ("llama", TIED, lora(modules_to_save=["lm_head", "embed_tokens"])),
    "the head alone, tied": ("llama", TIED, lora(target_modules=["lm_head"])),
    "the embedding alone, tied": ("llama", TIED, lora(target_modules=["embed_tokens"])),
    "kept tied": ("llama", TIED, lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "some tokens, tied": ("llama", TIED, lora(trainable_token_indices=[5, 7])),
    "experts": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        lora(target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]),
    ),
}


@pytest.mark.parametrize("kind", LORAS)
def test_a_lora_merges_to_the_model_that_was_trained(kind, tmp_path, caplog):
    family, changes, config = LORAS[kind]
    base = tiny.save(family, tmp_path / "base", **changes)
    assert_computes_the_same(fine_tune(base, config), locate("adapter"), base)
    stays_tied = kind in ("kept tied", "some tokens, tied", "Conv1D")
    assert woqtool.load(woqtool.quantize("adapter").path).config.tie_word_embeddings == stays_tied
    assert "loaded whole" not in caplog.text


OTHERS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "BEFT": {},
    "BOFT": {},
    "C3A": {"block_size": 16},
    "DEFT": {},
    "DELORA": {},
    "FOURIERFT": {"n_frequency": 100},
    "FROD": {},
    "GLORA": {},
    "GRALORA": {},
    "HIRA": {},
    "HRA": {},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "LOHA": {"alpha": 64},
    "LOKR": {},
    "MISS": {"r": 8},
    "OFT": {"oft_block_size": 8},
    "OSF": {},
    "PACA": {},
    "PEANUT": {},
    "PSOFT": {"r": 4},
    "PVERA": {"r": 8},
    "RANDLORA": {"r": 8},
    "ROAD": {"group_size": 8},
    "SHIRA": {"r": 4},
    "SUPERTUNING": {},
    "TINYLORA": {},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [4, 9]},
    "UNILORA": {},
    "VBLORA": {"vector_length": 8, "num_vectors": 8},
    "VERA": {"r": 8},
    "WAVEFT": {"n_frequency": 100},
}


@pytest.mark.parametrize("kind", OTHERS)
def test_every_other_kind_that_peft_merges(kind, tmp_path, caplog):
    base = tiny.save("qwen2", tmp_path / "base")
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind](**{"target_modules": ATTENTION} | OTHERS[kind])
    fine_tune(base, config)
    loaded = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), "adapter")
    assert_computes_the_same(loaded.merge_and_unload(), locate("adapter"), base)
    assert ("loaded whole" in caplog.text) == (kind == "FROD")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [331]}]
)
def test_new_tokens_and_the_adapters_own_tokenizer(tmp_path, tied, options):
    base = tiny.save("llama", tmp_path / "base", tie_word_embeddings=tied)
    model = fine_tune(base, lora(**options), vocabulary=tiny.VOCABULARY + 2)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>", "<newer>"])
    tokenizer.chat_template = "{{ messages[0].content }}<newer>"
    tokenizer.save_pretrained("adapter")
    assert_computes_the_same(model, locate("adapter"), base)
    generator = woqtool.Generator(woqtool.quantize("adapter").path)
    assert generator.generate("<new>", chat=True, max_new_tokens=1).prompt_tokens == 2


def test_every_way_of_giving_it_makes_the_weights_of_pefts_merge(woq, llama, packed, tmp_path):
    model = fine_tune(llama, lora())
    model.save_pretrained("as bin", safe_serialization=False)
    shutil.copytree("adapter", shutil.copytree(llama, "both"), dirs_exist_ok=True)
    expected = oracles.dequantized(woqtool.quantize(tiny.save(model.merge_and_unload(), "merged"), "merged.out").path)
    fingerprints = set()
    for arguments in (
        ["adapter"],
        ["as bin"],
        ["both"],
        ["both", "--adapter", "both"],
        [llama, "--adapter", "adapter"],
    ):
        assert woq("quantize", *arguments, "--force").code == 0
        found = oracles.dequantized(tmp_path / "packed.safetensors")
        assert all(torch.equal(found[name], expected[name]) for name in expected)
        fingerprints.add(woq("inspect", "--json").json["source"]["fingerprint"])
    assert len(fingerprints) == 1 and oracles.read(packed)[1]["source"]["fingerprint"] not in fingerprints
    assert str(tmp_path) not in json.dumps(oracles.read(tmp_path / "packed.safetensors")[1])


def test_fidelity_diagnosis_and_the_gate_compare_with_the_merged_model(woq, llama, tmp_path):
    fine_tune(llama, lora(lora_alpha=64))
    woq("quantize", "adapter", "--bits", 8)
    fidelity = ("eval", "--task", "fidelity", "--limit", 1, "--json")
    assert woq(*fidelity).json["results"]["fidelity"]["kl"] < 0.002
    assert woq("eval", llama, "--source", "adapter", *fidelity[1:]).json["results"]["fidelity"]["kl"] > 0.05
    assert woq("diagnose").code == 0
    shutil.move("adapter", elsewhere := tmp_path / "runs/last")
    woq(*fidelity).fails(2, "adapter", "--adapter")
    assert woq(*fidelity, "--adapter", elsewhere).code == woq(*fidelity, "--source", elsewhere).code == 0
    Path("r.yaml").write_text(
        f"model: {llama}\nquantize: {{adapter: runs/last, bits: 8}}\n"
        "eval: {tasks: fidelity, limit: 1}\ngates: [{metric: fidelity.kl, max: 0.002}]"
    )
    assert "--adapter runs/last" in woq("run", "r.yaml", "--json").json["variants"][0]["command"]
    tiny.edit_json(elsewhere / "adapter_config.json", lora_alpha=65)
    woq(*fidelity, "--source", elsewhere).fails(2, "fingerprint differs")


def test_calibration_takes_the_merged_model(llama, tmp_path):
    merged = tiny.save(fine_tune(llama, lora()).merge_and_unload(), tmp_path / "merged")
    options = {"method": "gptq", "samples": 4, "seq_len": 32}
    found, expected = (
        oracles.dequantized(woqtool.quantize(m, f"{i}.out", **options).path) for i, m in enumerate(["adapter", merged])
    )
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def test_only_one_modules_weights_are_held_at_a_time(llama, monkeypatch):
    fine_tune(llama, lora(target_modules="all-linear", use_dora=True))
    source = SourceModel(locate("adapter"))
    merger = source.tensors["model.layers.0.mlp.up_proj.weight"].read.func.__self__
    model, read, most = merger._model, StoredTensor.read, []

    def counting(self, rows=None):
        most.append(sum(any(p.stride()) for p in model.names.values() if p.ndim == 2))
        return read(self, rows)

    monkeypatch.setattr(StoredTensor, "read", counting)
    for name in source.specs:
        source.read(name)
    assert len(most) > 14 and max(most) == 0


def test_what_cannot_be_merged_is_refused_with_the_reason(woq, llama, tmp_path):
    fine_tune(llama, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prompt")
    woq("quantize", "prompt").fails(2, "learns a prompt")
    fine_tune(llama, lora(alora_invocation_tokens=[5]), "activated")
    woq("quantize", "activated").fails(2, "can't be merged")
    fine_tune(llama, lora(), "run/checkpoint-5")
    woq("quantize", "run").fails(2, "adapters in checkpoint-5")
    woq("quantize", llama, "--adapter", "run").fails(2, "adapters in checkpoint-5")
    adapter = shutil.copytree("run/checkpoint-5", tmp_path / "adapter")
    for other in ({"hidden_size": 64}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}):
        woq("quantize", tiny.save("llama", "other", **other), "--adapter", adapter).fails(2, "its base model")
    woq("quantize", adapter, "-o", llama / "model.safetensors", "--force").fails(2, "model's own files")
    woq("quantize", adapter, "-o", adapter / "adapter_model.safetensors", "--force").fails(2, "model's own files")
    woq("quantize", adapter, "--adapter", "run/checkpoint-5").fails(2, "merges only one")
    woq("import", adapter).fails(2, "--adapter")
    weights = safetensors.torch.load((adapter / "adapter_model.safetensors").read_bytes())
    weights[max(weights)][0] = torch.nan
    safetensors.torch.save_file(weights, adapter / "adapter_model.safetensors")
    woq("quantize", adapter).fails(2, "NaN")
    tiny.edit_json(adapter / "adapter_config.json", megatron_config={"a": 1}, megatron_core="this")
    woq("quantize", adapter).fails(2, "megatron")
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path="/gone/since/then")
    woq("quantize", adapter).fails(2, "/gone/since/then", "--adapter")
    shutil.copy(adapter / "adapter_config.json", shutil.copytree(llama, "half"))
    woq("quantize", "half").fails(2, "adapter_model.safetensors")
    assert not (tmp_path / "packed.safetensors").exists()


def test_an_adapter_of_a_multimodal_models_text_part():
    text = tiny.COMMON | tiny.GROUPED | {"head_dim": 32, "layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 96}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    tiny.save(transformers.Qwen3_5ForConditionalGeneration(config), "base")
    assert_computes_the_same(fine_tune("base", lora()), locate("adapter"), "base")


def test_a_template_in_the_adapters_settings_wins_over_the_bases_file(llama):
    fine_tune(llama, lora())
    tiny.edit_json(Path(shutil.copy(llama / "tokenizer_config.json", "adapter")), chat_template="TUNED")
    assert SourceModel(locate("adapter")).assets.tokenizer.chat_template == "TUNED"
