import json
import re
import shutil

import markdown_it
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
import yaml
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

import woqtool
from tests import oracles, tiny
from woqtool.storage.checkpoint.reader import Checkpoint

IDS = torch.arange(1, 40)[None]
EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "granitemoe": {"num_local_experts": 4},
}


def assert_stock_transformers_loads(folder, source, path):
    """With exactly the checkpoint's values in every tensor."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        model(IDS)  # compressed-tensors expands its weights at the first call
    found = model.state_dict()
    for name, expected in oracles.dequantized_model(source, path).state_dict().items():
        assert torch.equal(found[name], expected), name


@pytest.mark.parametrize("scheme", ["sym", "asym"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_compressed_tensors_is_exact(llama, bits, scheme):
    options = {
        2: {"group_size": 64},
        3: {"scale_dtype": "fp32"},
        4: {"skip": "*.0.*.o_proj"},
        8: {"group_size": "channel"},
    }
    path = woqtool.quantize(llama, bits=bits, scheme=scheme, **options[bits]).path
    assert woqtool.export(path, "out", format="compressed-tensors").exact
    assert_stock_transformers_loads("out", llama, path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("opt", {"word_embed_proj_dim": 64}),
        ("gpt_neox", {}),
        ("llama", {"intermediate_size": 100, "tie_word_embeddings": True}),
    ],
)
def test_other_families_and_odd_sizes_as_compressed_tensors(family, changes, tmp_path):
    source = tiny.save(family, tmp_path / "model", **changes)
    woqtool.export(path := woqtool.quantize(source, bits=3).path, "out", format="compressed-tensors")
    assert_stock_transformers_loads("out", source, path)


def test_mixed_widths_where_names_on_disk_differ(tmp_path, monkeypatch):
    text = tiny.COMMON | tiny.GROUPED | {"head_dim": 24}
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 8,
    }
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    source = tiny.save(transformers.Gemma3ForConditionalGeneration(config), tmp_path / "model")
    woqtool.export(
        path := woqtool.quantize(source, target_bits=4.2, samples=2, seq_len=32).path,
        "out",
        format="compressed-tensors",
    )
    assert_stock_transformers_loads("out", source, path)


def test_mixed_widths_in_shards(llama, tmp_path, monkeypatch):
    path = woqtool.quantize(llama, target_bits=4.2, samples=2, seq_len=32).path
    assert len({layer.grid.bits for layer in Checkpoint(path).layers.values()}) > 2
    monkeypatch.setattr("woqtool.formats.folder.SHARD_BYTES", 100_000)
    result = woqtool.export(path, "out", format="compressed-tensors")
    assert len(list(result.path.glob("model-*"))) > 2 and "dequantize=True" in " ".join(result.notes)
    assert_stock_transformers_loads("out", llama, path)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "hrm_text", *EXPERTS])
def test_dense_is_exact(family, tmp_path):
    source = tiny.save(family, tmp_path / "model", **EXPERTS.get(family, {}))
    woqtool.export(path := woqtool.quantize(source, bits=3).path, "out", format="dense")
    assert_stock_transformers_loads("out", source, path)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(("family", "bits"), [("mixtral", 4), ("qwen3_moe", 3)])
def test_symmetric_experts_as_compressed_tensors(woq, family, bits, tmp_path):
    source = tiny.save(family, tmp_path / "model", **EXPERTS[family])
    woqtool.export(path := woqtool.quantize(source, bits=bits, scheme="sym").path, "out", format="compressed-tensors")
    assert_stock_transformers_loads("out", source, path)
    woqtool.quantize(source, force=True)
    woq("export", "--format", "compressed-tensors", "-o", "other").fails(2, "asymmetric experts", "--scheme sym")


@pytest.mark.parametrize("scheme", ["sym", "asym"])
def test_awq_is_read_back_by_compressed_tensors(llama, scheme, tmp_path):
    path = woqtool.quantize(llama, scheme=scheme, group_size=64).path
    assert woqtool.export(path, "out", format="awq").exact
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    tensors = AutoAWQConverter.from_autoawq_config(config).process(safetensors.torch.load_file("out/model.safetensors"))
    for name, expected in oracles.dequantized(path).items():
        if ".layers." in name:
            n, k = expected.shape
            codes = oracles.unpack(tensors[f"{name}.weight_packed"].numpy(), 4, k)
            zeros = oracles.unpack(tensors[f"{name}.weight_zero_point"].numpy().T, 4, n).T
            values = oracles.values(codes, tensors[f"{name}.weight_scale"].numpy(), zeros, config["group_size"])
            np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize(
    ("family", "options", "format_name", "phrases"),
    [
        ("gpt2", {}, "compressed-tensors", ("Conv1D", "gguf")),
        ("gpt2", {}, "awq", ("Conv1D",)),
        ("opt", {}, "gguf", ("model type opt",)),
        ("llama", {"bits": 8}, "gguf", ("asymmetric int8", "--scheme sym")),
        ("llama", {"bits": 3}, "awq", ("--bits 4",)),
        ("llama", {"skip": "*.o_proj"}, "gptq", ("o_proj", "--skip")),
        ("granitemoe", {"scheme": "sym"}, "compressed-tensors", ("one tensor", "dense")),
    ],
)
def test_a_misfit_is_known_in_advance_and_never_written(woq, tmp_path, family, options, format_name, phrases):
    source = tiny.save(family, tmp_path / "model", **EXPERTS.get(family, {}))
    planned = woqtool.quantize(source, dry_run=True, **options).details["exports"]
    woqtool.quantize(source, **options)
    assert woq("inspect", "packed.safetensors", "--json").json["exports"] == planned
    assert planned[format_name]["fit"] == "impossible" and planned["dense"]["fit"] == "exact"
    woq("export", "--format", format_name, "-o", "out").fails(2, *phrases)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "packed.safetensors"]


@pytest.mark.parametrize("format_name", ["gguf", "gptq", "awq"])
def test_rounded_scales_are_reported_and_ruined_ones_refused(woq, llama, tmp_path, format_name):
    size = woqtool.quantize(llama, scale_dtype="fp32").details["exports"][format_name]["bytes"]
    result = woq("export", "--format", format_name, "-o", "out", "--json")
    assert (
        not result.json["exact"] and 1e-4 < result.json["scale_rounding"] < 5e-4 and "--scale-dtype fp16" in result.err
    )
    assert size < result.json["bytes"] < size + 40_000
    model = tiny.build("llama").requires_grad_(False)
    model.model.layers[1].mlp.up_proj.weight *= 1e-7
    woqtool.quantize(tiny.save(model, tmp_path / "small"), force=True)
    woq("export", "--format", format_name, "-o", "other").fails(2, "up_proj", "fp16's range")


@pytest.mark.parametrize(("destination", "format_name"), [("gguf", "gguf"), ("vllm", "compressed-tensors")])
def test_for_picks_what_is_exact(woq, llama, destination, format_name):
    made = woq("quantize", llama, "--for", destination.upper(), "--json").json
    assert (made["exports"][format_name]["fit"], made["exports"][format_name]["remarks"]) == ("exact", [])
    assert (made["settings"]["for"], made["settings"]["scheme"]) == (destination, "sym")
    assert woq("export", "--format", format_name, "-o", "out", "--json").json["exact"]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (("gguf", "--scale-dtype", "fp32"), "--scale-dtype fp16"),
        (("gguf", "--bits", 8, "--scheme", "asym"), "--scheme sym"),
        (("gguf", "--target-bits", 4, "--scheme", "asym"), "--scheme sym"),
        (("vllm", "--skip", "*.k_proj"), "Skip both"),
        (("tgi",), "gguf, vllm"),
    ],
)
def test_for_refuses_a_conflict_at_the_start(woq, llama, tmp_path, options, phrase):
    woq("quantize", llama, "--for", *options).fails(2, phrase)
    assert not list(tmp_path.iterdir())


def test_outputs_appear_whole_and_replace_only_exports(woq, packed, llama, tmp_path, monkeypatch):
    command = ("export", packed, "--format", "dense", "-o")
    assert woq(*command, "é/a b").code == 0
    before = (tmp_path / "é/a b/model.safetensors").read_bytes()
    woq(*command, "é/a b").fails(2, "--force")
    with monkeypatch.context() as patch:
        full = OSError(28, "No space left on device")
        patch.setattr("woqtool.formats.folder.as_bytes", lambda _: (_ for _ in ()).throw(full))
        woq(*command, "é/a b", "--force", "--dtype", "bf16").fails(3, "No space")
    assert [path.name for path in (tmp_path / "é").iterdir()] == ["a b"]
    assert (tmp_path / "é/a b/model.safetensors").read_bytes() == before
    assert "rounded to bf16" in woq(*command, "é/a b", "--force", "--dtype", "bf16").err
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "é/a b").dtype == torch.bfloat16
    (tmp_path / "é/a b/model-int3.safetensors").write_text("mine")
    woq("export", packed, "--format", "gguf", "-o", "é/a b/model-int3.safetensors", "--force").fails(2, "not a GGUF")
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    assert woq(*command, "link").code == 0 and (tmp_path / "disk/config.json").exists()
    for folder in ("é/a b", llama):
        woq(*command, folder, "--force").fails(2, "no record", "-o export")
    woq(*command, packed.parent, "--force").fails(2, "holds it")
    woq("export", packed, "--format", "gguf", "-o", packed, "--force").fails(2, "is the checkpoint")


def test_the_card_has_the_gates_results_for_these_weights_only(woq, tmp_path):
    name = "<b>[x](y)*"
    source = tiny.save("llama", tmp_path / name)
    woqtool.quantize(source, "other.safetensors", bits=3)
    woqtool.quantize(source, for_="vllm")
    recipe = {"model": name, "quantize": {"for": "vllm"}, "eval": {"tasks": "fidelity", "limit": 2}}
    (tmp_path / "r.yaml").write_text(yaml.safe_dump(recipe | {"gates": [{"metric": "fidelity.kl", "max": 0}]}))
    assert woq("run", "r.yaml", "--json").json["variants"][0]["command"].endswith("' --for vllm")
    assert woq("export", "--format", "compressed-tensors", "-o", "out").code == 0
    _, front, body = (tmp_path / "out/README.md").read_text().split("---\n", 2)
    html = markdown_it.MarkdownIt().enable("table").render(body)
    assert "woq" in yaml.safe_load(front)["tags"] and "<h1>&lt;b&gt;[x](y)*, quantized" in html
    assert "did not pass" in html and "<td>fidelity.kl</td>" in html and "<td>restricted</td>" in html
    assert woq("export", "other.safetensors", "--format", "dense", "-o", "plain").code == 0
    assert "No gate" in (tmp_path / "plain/README.md").read_text()
    woq("export", "other.safetensors", "--format", "dense", "-o", "x", "--report", "woq-report").fails(2, "No variant")


def test_tensors_that_transformers_ignores_are_declared_as_floats(llama, tmp_path):
    from tests.sources.test_sources import edit_weights

    folder = shutil.copytree(llama, tmp_path / "model")
    edit_weights(folder, lambda tensors: tensors.update({"mtp.layers.0.mlp.up_proj.weight": torch.ones(32, 32)}))
    path = woqtool.quantize(folder).path
    for name, key in {"compressed-tensors": "ignore", "awq": "modules_to_not_convert", "gptq": "dynamic"}.items():
        woqtool.export(path, name, format=name)
        declared = json.loads((tmp_path / name / "config.json").read_text())["quantization_config"][key]
        assert any(re.match(entry.removeprefix("-:"), "mtp.layers.0.mlp.up_proj") for entry in declared)


@pytest.mark.parametrize(
    ("bits", "scheme", "in_vllm"),
    [
        (4, "sym", {"compressed-tensors", "gptq", "awq"}),
        (4, "asym", {"compressed-tensors", "awq"}),
        (8, "sym", {"compressed-tensors", "gptq"}),
        (8, "asym", {"compressed-tensors"}),
        (2, "sym", {"compressed-tensors"}),
    ],
)
def test_each_export_says_which_runtimes_load_it(woq, llama, bits, scheme, in_vllm):
    options = ("--bits", bits, "--scheme", scheme)
    exports = woq("quantize", llama, *options, "--json").json["exports"]
    assert {name for name, found in exports.items() if "vLLM" in found["runtimes"]} == in_vllm | {"dense"}
    assert ("not in vLLM" in woq("export", "--format", "gptq", "-o", "out").err) == ("gptq" not in in_vllm)
    assert ("NVIDIA" in " ".join(exports["compressed-tensors"]["remarks"])) == (len(in_vllm) == 1)
    assert woq("quantize", llama, *options, "--for", "vllm", "--dry-run").code == 0
