import numpy as np
import pytest
import torch

import woqtool
from tests import faults, oracles, tiny
from tests.formats.test_export import EXPERTS, IDS
from woqtool.evaluation.fidelity import default_text
from woqtool.storage.checkpoint.reader import Checkpoint


@pytest.fixture(scope="module", params=EXPERTS)
def source(request, tmp_path_factory):
    return tiny.save(request.param, tmp_path_factory.mktemp("experts") / "model", **EXPERTS[request.param])


def test_experts_are_rounded_one_by_one_and_run_packed(woq, source, caplog):
    path = woqtool.quantize(source, bits=3, group_size=64).path
    checkpoint, values = Checkpoint(path), oracles.dequantized(path)
    exact = oracles.transformers.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    stacks = {name: stack for name, stack in exact.named_parameters() if stack.ndim == 3}
    assert len(stacks) == 4 and not stacks.keys() & checkpoint.floats.keys()
    for name, stack in stacks.items():
        for expert, weight in enumerate(stack):
            expected = oracles.values(*oracles.round_to_nearest(weight.numpy(), 3, 64, "asym", "bf16"), 64)
            np.testing.assert_array_equal(values[f"{name}.{expert}"], expected)
    assert sum(name.endswith(("gate.weight", "router.weight")) for name in checkpoint.floats) == 2
    model = woqtool.load(path, compute="fp32")
    assert oracles.relative_error(model(IDS).logits, oracles.dequantized_model(source, path)(IDS).logits) < 1e-4
    assert "expanded to floats" not in caplog.text and all(parameter.ndim < 3 for parameter in model.parameters())
    assert len(woq("generate", "--prompt", "The", "--max-new-tokens", 3, "--json").json["token_ids"]) == 3


def test_a_fault_in_one_expert_is_named(woq, source, monkeypatch):
    layer = next(name for name in woqtool.quantize(source).details["layers"] if name.endswith("down_proj.2"))
    assert woq("diagnose", "--source", source).code == 0
    faults.break_quantizer(monkeypatch, faults.zeros_off_by_one, layer)
    woqtool.quantize(source, force=True)
    assert [finding["layer"] for finding in woq("diagnose", "--source", source, "--json").json["findings"]] == [layer]


def test_every_method_takes_experts(woq, source, tmp_path):
    (text := tmp_path / "text.txt").write_text(default_text(), encoding="utf-8")
    calibrated, losses = {"calibration": text, "samples": 32, "seq_len": 64}, []
    for options in (
        {"bits": 3},
        {"bits": 3, "method": "gptq"} | calibrated,
        {"target_bits": 3.6, "method": "tuned"} | calibrated,
    ):
        layers = woqtool.quantize(source, force=True, **options).details["layers"]
        assert {x["method"] for name, x in layers.items() if ".experts." in name} == {options.get("method", "rtn")}
        losses.append(woqtool.evaluate(tasks="fidelity", source=source, context=64).results["fidelity"]["kl"])
    assert max(losses[1:]) < losses[0]
    assert woq("diagnose", "--source", source).code == 0


def test_experts_that_no_token_reaches_are_quantized_and_listed(woq, tmp_path):
    folder = tiny.save("mixtral", tmp_path / "model", num_local_experts=16, num_experts_per_tok=1)
    (tmp_path / "text.txt").write_text("The cat sat.")
    result = woq("quantize", folder, "--method", "gptq", "--calibration", "text.txt", "--json")
    experts = {name: layer["method"] for name, layer in result.json["layers"].items() if ".experts." in name}
    unreached = [name for name, method in experts.items() if method == "rtn"]
    assert len(experts) == 64 and 0 < len(unreached) < 64 and all(name in result.err for name in unreached)


def test_skipping_an_expert_leaves_its_stack_as_floats(source):
    path = woqtool.quantize(source, skip="*.0.*.down_proj.1").path
    assert sum(len(spec.shape) == 3 for spec in Checkpoint(path).floats.values()) == 1
    logits = woqtool.load(path, compute="fp32")(IDS).logits
    assert torch.allclose(logits, oracles.dequantized_model(source, path)(IDS).logits, atol=1e-4)
