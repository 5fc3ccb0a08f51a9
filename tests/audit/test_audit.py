"""The audit, under a recipe whose only gate passes anything. tests/fault_table.py does the same on real models."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import woqtool
from tests import fault_generator, fault_table, faults, oracles, tiny
from woqtool.audit.checkpoint import decoder
from woqtool.evaluation.fidelity import default_text
from woqtool.gate.executors.worker import Worker
from woqtool.storage.checkpoint import format as fmt

TEMPLATE = fmt.FILES + "chat_template.jinja"
LAYER = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def sound(request, tmp_path_factory):
    """A model, and checkpoints of it by every method and at every width."""
    folder = tmp_path_factory.mktemp("sound")
    model = tiny.save(request.param, folder / "model")
    (text := folder / "text.txt").write_text(default_text())
    chosen = list(fault_table.sound_settings(text, 4, 64))[request.param == "gpt2" :: 3]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WOQ_CACHE_DIR", str(folder / "cache"))
        return model, [woqtool.quantize(model, folder / f"{n}.safetensors", **s).path for n, s in enumerate(chosen)]


def test_sound_checkpoints_raise_no_finding(sound):
    for path in sound[1]:
        variant = fault_table.gate(sound[0], path)
        assert (variant.verdict, variant.findings) == ("passed", [])


def test_every_kind_of_fault_is_caught_and_located(sound):
    model, paths = sound
    for number, kind in enumerate(fault_generator.kinds(paths[0])):
        result = fault_table.check_fault(model, paths[number % len(paths)], kind, np.random.default_rng(number))
        assert result["caught"] and result["located"], (kind, result)


def with_template(path, template):
    tensors, metadata = oracles.read(path)
    tensors[TEMPLATE] = torch.frombuffer(bytearray(template.encode()), dtype=torch.uint8)
    return oracles.write(Path("changed.safetensors"), tensors, metadata)


def test_a_change_can_be_accepted_and_then_no_other_is(woq, recipe, llama, packed):
    variants = [{"checkpoint": str(with_template(packed, tiny.CHAT_TEMPLATE.replace("\n", " ")))}]
    result = woq("run", recipe(variants=variants), "--json")
    (finding,) = result.json["variants"][0]["findings"]
    assert (result.code, finding["stage"], result.json["summary"]["decision"]) == (1, "template", "Don't ship")
    assert f"accept: [{finding['id']}]" in result.json["summary"]["why"][0]
    assert woq("diagnose", "changed.safetensors", "--source", llama, "--json").json["findings"] == [finding]
    accepting = recipe(variants=variants, accept=[finding["id"]])
    result = woq("run", accepting)
    assert result.code == 0 and result.out.startswith("Ship") and "Accepted by the recipe" in result.out
    headline = result.out.partition("Next:")[0]
    assert finding["id"] in headline and "no fault" not in headline
    assert woq("export", "changed.safetensors", "--format", "dense", "-o", "dense").code == 0
    for path in (*Path("woq-report").glob("report.*"), Path("dense/README.md")):
        assert finding["id"] in path.read_text(), path
    with_template(packed, "{{ messages[0].content }}")
    assert woq("run", accepting).code == 1
    woq("run", recipe(accept=["template"])).fails(2, "accept[0]", "id")


def test_a_lost_file_is_found(woq, recipe, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    tiny.edit_json(model / "generation_config.json", eos_token_id=[0, 9])
    path = woqtool.quantize(model).path
    for name, stage in ((TEMPLATE, "template"), (fmt.FILES + "generation_config.json", "config")):
        tensors, metadata = oracles.read(path)
        del tensors[name]
        oracles.write(Path("lost.safetensors"), tensors, metadata)
        result = woq("run", recipe(model="model", variants=[{"checkpoint": "lost.safetensors"}]), "--json")
        assert (result.code, {f["stage"] for f in result.json["variants"][0]["findings"]}) == (1, {stage})


def test_the_audit_is_cached_by_all_that_decides_it(woq, recipe, packed, monkeypatch):
    calls, audit = [], Worker.audit
    monkeypatch.setattr(Worker, "audit", lambda *arguments: calls.append(1) or audit(*arguments))
    tensors, metadata = oracles.read(packed)
    path = recipe(variants=[{"checkpoint": str(oracles.write(Path("a.safetensors"), tensors, metadata))}])
    assert (woq("run", path).code, woq("run", path).code, len(calls)) == (0, 0, 1)
    oracles.write(Path("a.safetensors"), tensors, metadata | {"ignored": ["model.norm.weight"]})
    result = woq("run", path)
    assert result.code == 2 and "model.norm.weight is missing" in result.out


@pytest.mark.parametrize(("undecided", "code"), [(None, 1), ("warn", 0)])
def test_without_its_source_a_checkpoint_is_undecided(woq, recipe, packed, passages, undecided, code):
    tensors, metadata = oracles.read(packed)
    oracles.write(Path("a.safetensors"), tensors, metadata | {"source": metadata["source"] | {"folder": "gone"}})
    sections = {
        "eval": {"tasks": "lambada_openai", "data": str(passages)},
        "variants": [{"checkpoint": "a.safetensors"}],
    }
    result = woq(
        "run", recipe(undecided=undecided, model=None, gates=[{"metric": "lambada_openai.acc", "min": 0}], **sections)
    )
    assert result.code == code and result.out.startswith("Can't tell") and "PASSED" not in result.out


@pytest.mark.parametrize("name", ["model.norm.weight", f"{LAYER}.weight_scale"])
def test_an_imported_checkpoint_that_rescales_nothing_may_not_rescale_one_tensor(woq, llama, name):
    woqtool.export(woqtool.quantize(llama, group_size=32).path, "exported", format="compressed-tensors")
    path = woqtool.import_checkpoint("exported", "imported.safetensors").path
    assert woq("diagnose", path, "--source", llama).code == 0
    tensors, metadata = oracles.read(path)
    tensors[name] *= 2
    findings = woq("diagnose", oracles.write(Path("bad"), tensors, metadata), "--source", llama, "--json").json[
        "findings"
    ]
    assert [finding["layer"] for finding in findings] == [name.rpartition(".")[0]]


def findings_after(woq, path, source, change):
    tensors, metadata = oracles.read(path)
    change(tensors, metadata)
    result = woq("diagnose", oracles.write(Path("bad"), tensors, metadata), "--source", source, "--json")
    return {finding["layer"] for finding in result.json["findings"]}


def test_scales_folded_into_norms_are_no_fault_unless_a_linear_fails_to_undo_them(woq, llama):
    model = tiny.build("llama").requires_grad_(False)
    for block in model.model.layers:
        gains = (0.5 * torch.randn(96)).exp()
        block.post_attention_layernorm.weight /= gains
        block.mlp.gate_proj.weight *= gains
        block.mlp.up_proj.weight *= gains
    woqtool.export(
        woqtool.quantize(tiny.save(model, "folded"), group_size=32).path, "exported", format="compressed-tensors"
    )
    path = woqtool.import_checkpoint("exported", "imported.safetensors").path
    norms = {f"model.layers.{index}.post_attention_layernorm" for index in range(2)}
    assert findings_after(woq, path, llama, lambda *_: None) == set()
    assert findings_after(woq, path, llama, lambda tensors, _: tensors[f"{min(norms)}.weight"].add_(1)) == {min(norms)}
    assert findings_after(woq, path, llama, lambda tensors, _: [tensors[f"{n}.weight"].zero_() for n in norms]) >= norms
    assert findings_after(woq, path, llama, lambda tensors, _: tensors[f"{LAYER}.weight_scale"][:8].neg_()) == {LAYER}


@pytest.mark.parametrize("method", ["gptq", "imported"])
def test_a_layers_label_does_not_loosen_its_audit(woq, llama, packed, method):
    assert findings_after(woq, packed, llama, lambda _, header: header["layers"][LAYER].update(method=method)) == {
        LAYER
    }


def test_a_row_of_zeros_is_no_kernels_fault_and_a_lost_record_is_found(woq):
    model = tiny.build("llama").requires_grad_(False)
    model.model.layers[0].mlp.up_proj.weight[5] = 0
    path = woqtool.quantize(tiny.save(model, "model"), method="tuned", scheme="sym", samples=4, seq_len=32).path
    assert findings_after(woq, path, "model", lambda *_: None) == set()
    assert findings_after(woq, path, "model", lambda _, header: header["solved"].update({LAYER: {}})) == {LAYER}


def test_the_advice_names_a_variant_that_a_gate_holds(woq, recipe):
    gates = [{"metric": "fidelity.kl", "max": 5, "where": {"bits": 8}}]
    summary = woq("run", recipe(matrix={"bits": [2, 8]}, gates=gates), "--json").json["summary"]
    assert summary["next"].endswith("--bits 8") and "No gate holds the accuracy of bits=2." in summary["why"]


def test_the_ranking_adds_up_to_the_checkpoints_kl(woq, llama):
    path = woqtool.quantize(llama, bits=2).path
    ranking = woq("diagnose", path, "--source", llama, "--json").json["ranking"]
    measured = woqtool.evaluate(path, "fidelity", source=llama, context=64, limit=40).results["fidelity"]["kl"]
    assert sum(layer["kl"] for layer in ranking) == pytest.approx(measured, rel=0.1)


def test_an_export_after_a_failed_gate_warns_and_its_card_is_whole(woq, recipe, llama, tmp_path, monkeypatch):
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "README.md").write_text("\ufeff---\r\ntags: [a]\r\nlicense: apache-2.0\r\n---\r\nlicense: other")
    faults.break_quantizer(monkeypatch, faults.zeros_off_by_one, LAYER)
    woqtool.quantize(model, group_size=32)
    assert woq("run", recipe(model="model", variants=[{"checkpoint": "packed.safetensors"}])).code == 1
    for name in ("gguf", "dense"):
        assert "did not pass the gate" in woq("export", "--format", name, "-o", name).err
    card = Path("dense/README.md").read_text()
    for words in ("license: apache-2.0", "## Usage", "did not pass", "| Passages |", "95% interval", LAYER):
        assert words in card


def test_a_model_with_a_very_short_context_is_diagnosed(woq, tmp_path):
    folder = tiny.save("llama", tmp_path / "model", max_position_embeddings=8)
    woq("quantize", folder)
    assert woq("diagnose", "--source", folder, "--json").json["findings"] == []


def test_a_nan_in_the_native_engines_last_decoded_token_is_found(woq, llama, monkeypatch):
    healthy = decoder._trace

    def trace(*arguments):
        steps, hidden, logits = healthy(*arguments)
        logits[-1, 0] = np.nan
        return steps, hidden, logits

    monkeypatch.setattr(decoder, "_trace", trace)
    woq("quantize", llama)
    (finding,) = woq("diagnose", "--source", llama, "--json").json["findings"]
    assert "native engine's logits" in finding["message"]
