"""`--gguf-type` and `--target-size`."""

import math
import re
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
import transformers

import woqtool
from tests import ggufs, oracles, tiny
from woqtool import pipeline
from woqtool.cli.inspect import inspect_model
from woqtool.evaluation.fidelity import default_text
from woqtool.locations.locate import locate
from woqtool.pipeline import gguf_plan
from woqtool.pipeline.plan import make_plan
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.pipeline.write import PlannedFile, write_files
from woqtool.quant.gguf.table import TYPES
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.source import SourceModel
from woqtool.storage.gguf.mixes import MIXES, PURE_TYPES, SMALL_MIXES
from woqtool.targets.opening import open_target

RUNTIME = RuntimeOptions().resolve()


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(default_text(), encoding="utf-8")
    return {"calibration": path, "samples": 32, "seq_len": 64}


def divergence(folder, path):
    """By transformers on what the gguf package decodes, and on text that calibration doesn't reach."""
    ids = torch.tensor(tiny.tokenizer().encode(default_text())[-512:]).view(8, 64)
    model, values = transformers.AutoModelForCausalLM.from_pretrained(folder), ggufs.decoded(path)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    with torch.no_grad():
        p = model(ids).logits.log_softmax(-1)
        for name, parameter in model.named_parameters():
            heads = {"q_proj": 4, "k_proj": 2}.get(name.split(".")[-2])
            stored = values[names.get_name(name, (".weight",))]
            parameter.copy_(torch.tensor(ggufs.unpermuted(heads)(stored) if heads else stored))
        return float((p.exp() * (p - model(ids).logits.log_softmax(-1))).sum(-1).mean())


@pytest.fixture
def pure(monkeypatch):
    """Makes a codebook type's name stand for that type, and not for the mix."""
    for module in (pipeline.settings, gguf_plan):
        monkeypatch.setattr(module, "MIXES", [name for name in MIXES if name not in TYPES])


@ggufs.needs_llama_cpp
@pytest.mark.parametrize("name", TYPES)
def test_every_type_loads_in_llama_server_and_predicts_as_decoded(wide, pure, name):
    result = woqtool.quantize(wide, gguf_type=name.lower(), head_bits="none")
    assert open_target(result.path).audit(open_target(wide).model, RuntimeOptions(engine="torch")).findings == []
    assert result.path.name == "packed.gguf" and result.path.stat().st_size == result.file_bytes
    assert {kind for tensor, kind in ggufs.kinds(result.path).items() if "ffn_up" in tensor} == {name}
    prompt = tiny.tokenizer().encode("The history of the")
    with ggufs.llama_server(result.path) as post:
        reply = post("completion", prompt=prompt, n_predict=1, temperature=0, n_probs=3, grammar='root ::= "a"')
    engine = open_target(result.path).load(RuntimeOptions(engine="torch"))
    expected = torch.tensor(engine.logits(engine.hidden([prompt], [1]))[0]).log_softmax(-1)
    for top in reply["completion_probabilities"][0]["top_logprobs"]:
        assert top["logprob"] == pytest.approx(float(expected[top["id"]]), abs=0.08)


@pytest.mark.parametrize("name", ["Q2_K", "IQ4_XS", "Q4_1", "IQ2_XS", "IQ3_S"])
def test_calibration_loses_less_on_the_same_grid(wide, text, pure, name):
    losses = {}
    for method in ("rtn", "gptq", "tuned"):
        options = {"method": method, "head_bits": 3} | ({} if method == "rtn" else text | {"self_samples": 0})
        result = woqtool.quantize(wide, f"{method}.gguf", gguf_type=name, **options)
        assert {layer["method"] for layer in result.details["layers"].values()} == {method}
        assert ggufs.kinds(result.path)["output.weight"] == "Q3_K"
        losses[method] = divergence(wide, result.path)
    assert losses["gptq"] < 0.8 * losses["rtn"] and losses["tuned"] < 1.05 * losses["gptq"]


@pytest.mark.parametrize("name", [*PURE_TYPES, *MIXES])
def test_a_file_has_the_label_that_was_asked_for(woq, llama, name):
    """This model's rows hold no K-quant, so most of these files have no tensor of the type that they are named for."""
    source = SourceModel(locate(llama))
    settings = QuantizeSettings.of({"gguf_type": name})
    write_files(source, [PlannedFile(settings, make_plan(source, settings), Path("a.gguf"))], RUNTIME)
    label = f"{name}_M" if name in ("Q3_K", "Q4_K", "Q5_K") else name  # llama-quantize takes those for the same.
    assert gguf.GGUFReader("a.gguf").fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{label}"]
    assert re.search(rf"Type:? +{label}\n", woq("inspect", "a.gguf").out)


def test_f16_is_f16_throughout_unless_a_head_is_asked_for(woq, llama):
    assert woq("quantize", llama, "--gguf-type", "f16").code == 0
    assert set(ggufs.kinds("packed.gguf").values()) == {"F16", "F32"}
    assert ggufs.kinds(woqtool.quantize(llama, "q.gguf", gguf_type="F16", head_bits=8).path)["output.weight"] == "Q8_0"


def test_rows_that_a_type_cannot_hold_take_its_stand_in(woq, llama):
    assert "take Q5_0" in woq("quantize", llama, "--gguf-type", "Q4_K").err
    assert set(ggufs.kinds("packed.gguf").values()) == {"Q5_0", "Q8_0", "F32"}


@pytest.mark.parametrize("method", ["rtn", "gptq"])
@pytest.mark.parametrize("options", [{}, {"gguf_type": "auto"}], ids=["woq", "gguf"])
def test_a_size_is_filled_and_never_passed(wide, text, options, method):
    least, most = woqtool.quantize(wide, target_size="1GB", dry_run=True, **options).details["reachable_bytes"]
    size = least + (most - least) // 5
    result = woqtool.quantize(wide, target_size=size, method=method, **options | text)
    assert 0.99 * size <= result.path.stat().st_size <= size
    with pytest.raises(woqtool.InputError, match="smallest file"):
        woqtool.quantize(wide, "small", target_size=least - 1000, **options)


def test_a_size_is_spent_where_it_matters(text, tmp_path):
    model = tiny.build("llama", hidden_size=256, intermediate_size=256, initializer_range=0.05).requires_grad_(False)
    for linear in (model.model.layers[1].self_attn.o_proj, model.model.layers[1].mlp.down_proj):
        linear.weight *= 0.02
    source = tiny.save(model, tmp_path / "model")
    uniform = woqtool.quantize(source, "uniform.gguf", gguf_type="Q4_K", head_bits=4, method="gptq", **text)
    mixed = woqtool.quantize(source, gguf_type="auto", target_size=uniform.file_bytes, method="gptq", **text)
    assert ggufs.kinds(mixed.path)["blk.1.ffn_up.weight"].startswith("IQ2")
    assert divergence(source, mixed.path) < 0.6 * divergence(source, uniform.path)


@ggufs.needs_llama_cpp
@pytest.mark.parametrize("mix", ["Q3_K_M", "Q4_K_M", "Q5_K_S"])
def test_a_mix_has_about_the_size_of_llama_quantizes(wide, mix):
    woqtool.quantize(wide, "float.gguf", gguf_type="F16", head_bits="none")
    ggufs.llama_cpp("llama-quantize", "float.gguf", "theirs.gguf", mix)
    planned = woqtool.quantize(wide, gguf_type=mix, dry_run=True)
    assert planned.file_bytes == pytest.approx(Path("theirs.gguf").stat().st_size, rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--gguf-type", "auto"], "--target-size"),
        (["--gguf-type", "Q4_K", "--target-size", "1MB"], "--gguf-type auto"),
        (["--gguf-type", "Q4_K", "--bits", "3"], "--bits"),
        (["--gguf-type", "Q4_K", "-o", "x.safetensors"], "x.gguf"),
        (["--gguf-type", "Q9_K"], "Q2_K"),
        (["--target-size", "large"], "MiB"),
        (["--target-size", "1MB", "-o", "x.gguf"], "--gguf-type auto"),
    ],
)
def test_options_that_do_not_go_together(woq, llama, arguments, phrase):
    woq("quantize", llama, *arguments).fails(2, phrase)


@pytest.mark.parametrize(
    ("bits", "scheme", "group", "kind"),
    [(2, "asym", 256, "Q2_K"), (3, "sym", 256, "Q3_K"), (4, "asym", 256, "Q4_K"), (4, "asym", 64, "Q4_1")],
)
def test_an_export_takes_the_smallest_exact_type(wide, bits, scheme, group, kind):
    path = woqtool.quantize(wide, bits=bits, scheme=scheme, group_size=group).path
    assert woqtool.export(path, "out.gguf", format="gguf").exact
    assert ggufs.kinds("out.gguf")["blk.0.ffn_up.weight"] == kind
    assert inspect_model("out.gguf", verify=False)["file_type"].startswith(kind)
    expected = oracles.dequantized(path)["model.layers.0.mlp.up_proj"]
    assert torch.equal(torch.tensor(ggufs.decoded("out.gguf")["blk.0.ffn_up.weight"]), expected)


@ggufs.needs_llama_cpp
@pytest.mark.parametrize("kv_heads", [1, 4])
def test_a_small_mix_has_the_size_of_llama_quantizes(tmp_path, kv_heads):
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8, "num_key_value_heads": kv_heads}
    source = SourceModel(locate(folder := tiny.save("llama", tmp_path / "deep", **shape)))
    woqtool.quantize(folder, "float.gguf", gguf_type="F16")
    Path("text").write_text(default_text()[:2000])
    ggufs.llama_cpp(
        "llama-imatrix", "-m", "float.gguf", "-f", "text", "-c", "32", "--chunks", "1", "-t", "1", "-o", "i.gguf"
    )
    for mix in SMALL_MIXES:
        log = subprocess.run(
            ["llama-quantize", "--dry-run", "--imatrix", "i.gguf", "float.gguf", mix], capture_output=True, text=True
        )
        theirs = float(re.search(r"quant size += +\S+ MiB \((\S+) BPW", log.stderr)[1])
        plan = make_plan(source, QuantizeSettings.of({"gguf_type": mix}))
        weights = sum(math.prod(place.shape) for place in plan.places)
        tensor_bytes = plan.target_bytes - (plan.header.nbytes - plan.header.record_bytes)  # Theirs has no key `woq`.
        assert 8 * tensor_bytes / weights == pytest.approx(theirs, abs=0.006), mix


def test_labels_fill_the_general_keys(woq, llama):
    labels = ("--model-name", "My Tune", "--license", "mit", "--base-model", "acme/base-1B")
    assert woq("quantize", llama, "--gguf-type", "bf16", *labels).code == 0
    keys = {name: field.contents() for name, field in gguf.GGUFReader("packed.gguf").fields.items()}
    assert (keys["general.name"], keys["general.license"]) == ("My Tune", "mit")
    assert keys["general.base_model.0.repo_url"] == "https://huggingface.co/acme/base-1B"
    assert set(ggufs.kinds("packed.gguf").values()) == {"BF16", "F32"}
    woq("quantize", llama, "--license", "mit").fails(2, "--gguf-type")
    woq("quantize", llama, "--gguf-type", "Q8_0", "--model-name", "../up").fails(2, "--model-name")
