import re
import shutil

import numpy as np
import pytest
import torch

import woqtool
from tests import oracles, tiny
from woqtool.methods.gptq import solve as gptq
from woqtool.methods.tuned import solve as tuned
from woqtool.methods.tuned.learner import learner_of
from woqtool.pipeline import calibrate as pipeline
from woqtool.storage.checkpoint.reader import Checkpoint


def plain(model, **options):
    return woqtool.quantize(model, "plain.safetensors", force=True, **{"bits": 3, "head_bits": "none"} | options).path


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_loses_less_than_with_plain_rounding(family, tmp_path, calibrate, divergence):
    folder = tiny.save(family, tmp_path / "model")
    path = calibrate(folder, method="tuned", seq_len=32, samples=12)
    assert divergence(folder, path) < 0.9 * divergence(folder, plain(folder))
    assert "tuned" in {layer.method for layer in Checkpoint(path).layers.values()}


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_quick_needs_no_text_and_loses_less_than_plain_rounding(woq, family, tmp_path, divergence):
    folder = tiny.save(family, tmp_path / "model")
    command = ("quantize", folder, "--method", "quick", "--bits", 3, "--head-bits", "none")
    result = woq(*command, "--json")
    assert "quick" in {layer["method"] for layer in result.json["layers"].values()}
    assert not re.search("damped|tokens, where|One document|template", result.err)
    assert divergence(folder, tmp_path / "packed.safetensors") < 0.9 * divergence(folder, plain(folder))
    assert woq("diagnose", "--source", folder, "--json").json["findings"] == []
    woq(*command, "--force", "--samples", 4).fails(2, "--samples", "--method gptq")


def test_plain_rounding_to_few_bits_points_to_quick(woq, llama):
    assert "--method quick" in woq("quantize", llama).out
    assert "--method quick" in woq("quantize", llama, "--gguf-type", "Q4_0").out
    assert "--method quick" not in woq("quantize", llama, "--force", "--bits", 8).out


def test_a_model_whose_blocks_cannot_be_run_apart(llama, calibrate, divergence, monkeypatch, caplog):
    monkeypatch.setattr("woqtool.engines.torch.blocks._same", lambda *_: False)
    path = calibrate(llama, method="tuned", seq_len=32, samples=12)
    assert "can't be run apart" in caplog.text and divergence(llama, path) < 0.9 * divergence(llama, plain(llama))


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 2, "scheme": "sym", "group_size": 64, "scale_dtype": "fp16"},
        {"bits": 3, "scheme": "sym", "sym_range": "restricted", "group_size": "channel", "head_bits": 8},
        {"bits": 4, "group_size": 128, "scale_dtype": "fp32", "skip": ["*.0.*.o_proj", "*.1.*.k_proj"]},
        {"bits": 8},
    ],
)
def test_every_grid_improves_and_passes_diagnosis(woq, llama, calibrate, divergence, options):
    losses = [divergence(llama, plain(llama, **options))]
    for method in ({"method": "gptq"}, {"method": "tuned"}, {"method": "tuned", "tune_by": "block"}):
        losses.append(divergence(llama, calibrate(llama, **options | method)))
        assert woq("diagnose", "--source", llama, "--engine", "torch", "--json").json["findings"] == []
    assert max(losses[1:]) < 0.9 * losses[0]


def test_later_layers_make_up_for_earlier_ones(llama, calibrate, divergence, monkeypatch):
    corrected = divergence(llama, calibrate(llama, samples=64))
    monkeypatch.setattr("woqtool.methods.gptq.block_solver.CORRECTION", 0)
    assert corrected < 0.95 * divergence(llama, calibrate(llama, samples=64))


@pytest.mark.parametrize(("bits", "gain"), [(2, 0.1), (4, 0.01), (3, 0)])
def test_a_weak_layer_makes_up_for_no_more_than_the_audit_accepts(woq, tmp_path, bits, gain):
    model = tiny.build("llama")
    for layer in (model.model.layers[1].self_attn.o_proj, model.model.layers[1].mlp.down_proj):
        layer.weight.data *= gain
    folder = tiny.save(model, tmp_path / "model")
    woq("quantize", folder, "--method", "quick", "--bits", bits)
    assert woq("diagnose", "--source", folder, "--json").json["findings"] == []


@pytest.mark.parametrize("tune_by", ["model", "block"])
def test_tuning_improves_on_its_start_and_a_harmful_round_is_dropped(
    llama, calibrate, divergence, monkeypatch, tune_by
):
    monkeypatch.setattr(
        "woqtool.methods.gptq.block_solver.CORRECTION", -0.5
    )  # leaves a random model something to learn
    start = calibrate(llama, "start", bits=2, samples=64, self_samples=0)
    options = {"bits": 2, "samples": 64, "self_samples": 0, "method": "tuned", "tune_by": tune_by}
    assert divergence(llama, calibrate(llama, **options)) < divergence(llama, start)
    monkeypatch.setattr(tuned, "GROUP_RATE", 10.0)
    kept = oracles.dequantized(calibrate(llama, **options))
    for name, values in oracles.dequantized(start).items():
        if tune_by == "model" or ".0." in name:  # by block, the stream is computed in another order of sums
            assert torch.equal(kept[name], values)


def test_gptq_adds_bundled_text_to_a_files_and_tuned_the_models_own(woq, llama, text, monkeypatch):
    command, seen = ("quantize", llama, "--samples", 4, "--seq-len", 32, "--force", "--json"), []
    solve = gptq.solve_blocks
    for module in (gptq, tuned):
        monkeypatch.setattr(
            module, "solve_blocks", lambda jobs, *rest: seen.append(jobs[0].windows) or solve(jobs, *rest)
        )

    def written(*options):
        settings = woq(*command, "--calibration", text, "--method", *options).json["settings"]
        own, bundled = settings.get("self_samples", 0), settings.get("calibration_bundled_tokens", 0) // 32
        assert settings["calibration_tokens"] == 32 * (4 + own) and torch.equal(seen[-1][:4], seen[0])
        assert len(seen[-1]) == 4 + own + bundled
        return own, bundled

    assert written("gptq", "--self-samples", 0) == written("tuned", "--self-samples", 0) == (0, 0)
    assert [written("gptq"), written("tuned"), written("gptq", "--self-samples", 4)] == [(0, 1), (2, 0), (4, 0)]
    woq(*command, "--method", "gptq")
    assert torch.equal(seen[-1], seen[-2][4:])

    woq(*command[:-1], "--method", "gptq", "--self-samples", 2).fails(2, "--self-samples adds to", "use --samples")
    woq("quantize", llama, "--force", "--method", "quick", "--self-samples", 2).fails(2, "doesn't use --self-samples")


def test_a_model_too_large_to_write_is_tuned_on_the_file_alone(woq, llama, text, monkeypatch):
    monkeypatch.setattr("woqtool.pipeline.self_text.available_memory", lambda: 1000)
    command = ("quantize", llama, "--method", "tuned", "--calibration", text, "--samples", 4, "--seq-len", 32)
    woq(*command, "--self-samples", 2).fails(3, "--self-samples 0")
    result = woq(*command, "--json")
    assert result.json["settings"]["calibration_tokens"] == 128 and "learns from yours alone" in result.err


def test_a_learner_has_autograds_gradients_and_repairs_wrong_codes(packed, monkeypatch):
    from tests.methods.test_solver import products

    monkeypatch.setattr("woqtool.methods.tuned.learner.MOST_MOVING_CODES", 16)
    weight = Checkpoint(packed).weight("model.layers.0.mlp.down_proj")
    exact, learner = torch.tensor(weight.dequantize()), learner_of(weight, products())
    broken = torch.tensor(weight.codes()[:, 0] < 14)
    learner.steps[:, 0, 0] += 2 * broken
    random = torch.Generator().manual_seed(0)
    for _ in range(40):
        x = torch.randn(64, weight.k, generator=random, requires_grad=True)
        learner.group_gains.grad = None
        (learner(x) - x.detach() @ exact.T).square().sum().backward()
    gains, inputs = torch.zeros_like(learner.group_gains, requires_grad=True), x.detach().requires_grad_()
    values = (learner.steps * (learner.scales().detach() * gains.exp())[..., None]).flatten(1)
    (inputs @ values.T - x.detach() @ exact.T).square().sum().backward()
    assert oracles.relative_error(learner.group_gains.grad, gains.grad) < 1e-2
    assert oracles.relative_error(x.grad, inputs.grad) < 1e-2

    learner.probing = True
    learner(x).backward(2**0.5 * torch.randn(64, weight.n, generator=random))
    moved = learner.move_codes(40, 1)
    left = learner.weight().codes().astype(int) - weight.codes()
    assert moved > 0.9 * broken.sum() and np.abs(left).sum() == left[:, 0].sum() == 2 * broken.sum() - moved


def test_a_model_too_large_for_whole_steps_is_tuned_by_block(woq, llama, text, monkeypatch):
    needs = pipeline.MemoryEstimate.__init__
    monkeypatch.setattr(
        pipeline.MemoryEstimate, "__init__", lambda self, *a: needs(self, *a) or setattr(self, "whole_model", 10**15)
    )
    command = ("quantize", llama, "--method", "tuned", "--calibration", text, "--samples", 4, "--seq-len", 32)
    woq(*command, "--tune-by", "model").fails(3, "whole-model step", "--tune-by block")
    result = woq(*command, "--json")
    assert result.json["settings"]["tune_by"] == "block"
    assert re.search(r"tuned by block.*Block 1 of 2: error [\d.]+%, \d+ s left", result.err, re.DOTALL)


def test_one_short_sentence(woq, llama, tmp_path, divergence):
    (tmp_path / "one.txt").write_text("The cat sat.")
    result = woq(
        "quantize", llama, "--method", "tuned", "--calibration", "one.txt", "--seq-len", 64, "--head-bits", "none"
    )
    assert result.code == 0
    for phrase in ("tokens, where --samples and --seq-len ask for 8,192", "damped more", "none can be held out"):
        assert phrase in result.err
    assert divergence(llama, tmp_path / "packed.safetensors") < 1.1 * divergence(llama, plain(llama, bits=4))


def test_layers_that_get_no_signal_are_rounded_plainly_and_listed(woq, tmp_path, text):
    model = tiny.build("opt", word_embed_proj_dim=64).requires_grad_(False)
    model.model.decoder.layers[0].fc1.bias.fill_(-100)  # its ReLU never fires
    tiny.save(model, tmp_path / "model")
    result = woq(
        "quantize", "model", "--method", "tuned", "--calibration", text, "--samples", 4, "--seq-len", 32, "--json"
    )
    rounded = [n for n, layer in result.json["layers"].items() if (layer["method"], layer["role"]) == ("rtn", "linear")]
    assert sorted(name.rpartition(".")[2] for name in rounded) == ["fc2", "project_in", "project_out"]
    assert all(name in result.err for name in rounded)
    assert woq("diagnose").code == 0


def test_a_damaged_source_is_refused_before_any_block(woq, tmp_path):
    model = tiny.build("llama").requires_grad_(False)
    model.model.layers[1].mlp.up_proj.weight[3, 4] = torch.nan
    result = woq("quantize", tiny.save(model, tmp_path / "model"), "--method", "gptq")
    result.fails(2, "layers.1.mlp.up_proj", "NaN")
    assert "Block" not in result.err


def test_a_model_without_a_tokenizer_writes_its_own_text(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "chat*"))
    assert (
        woqtool.quantize(folder, method="gptq", samples=2, seq_len=16).details["settings"]["calibration_tokens"] == 32
    )


def test_the_settings_make_the_file_again_and_hold_no_path(llama, calibrate, text):
    settings = Checkpoint(path := calibrate(llama, method="tuned", seed=7)).settings
    assert settings["calibration"] == text.name and str(text.parent) not in str(settings)
    shutil.copy(text, text.name)
    options = {name: value for name, value in settings.items() if not name.startswith("calibration_")}
    assert woqtool.quantize(llama, "again", **options).path.read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("options", "code", "phrases"),
    [
        (("--samples", 4), 2, ("doesn't use --samples", "--method gptq")),
        (("--method", "gptq", "--tune-by", "block"), 2, ("--method tuned",)),
        (("--method", "gptq", "--samples", 0), 2, ("--samples",)),
        (("--method", "gptq", "--samples", 10**6), 2, ("limit",)),
        (("--method", "gptq", "--calibration", "absent.txt"), 2, ("absent.txt does not exist",)),
        (("--method", "gptq", "--calibration", "."), 2, ("is not a file",)),
        (("--method", "gptq", "--calibration", "owner/name"), 3, ("owner/name", "give a file")),
        (("--target-bits", 3, "--bits", 3), 2, ("Leave out --bits",)),
        (("--target-bits", 2), 2, ("int2 takes", "--group-size")),
        (("--target-bits", "nan"), 2, ("--target-bits",)),
    ],
)
def test_bad_options(woq, llama, options, code, phrases):
    woq("quantize", llama, *options).fails(code, *phrases)


def test_recipes_calibrate_and_notice_a_changed_text(woq, llama, text, tmp_path):
    (tmp_path / "ci").mkdir()
    shutil.copy(text, tmp_path / "ci/own text.txt")
    (tmp_path / "ci/r.yaml").write_text(
        f"model: {llama}\nquantize: {{bits: 3, calibration: own text.txt, samples: 16, seq_len: 64}}\n"
        "matrix: {method: [rtn, gptq]}\neval: {tasks: [fidelity], limit: 4, context: 64}\n"
        "gates: [{metric: fidelity.kl, where: {method: gptq}, no_worse_than: {method: rtn}, margin: 0}]\n"
    )
    first = woq("run", "ci/r.yaml", "--json")
    assert first.code == 0 and "Block 1" in first.err
    commands = [variant["command"] for variant in first.json["variants"]]
    assert "--calibration" not in commands[0] and "--calibration 'own text.txt'" in commands[1]
    assert "Block 1" not in woq("run", "ci/r.yaml").err
    (tmp_path / "ci/own text.txt").write_text(text.read_text()[100:])
    assert "Block 1" in woq("run", "ci/r.yaml").err


def test_quick_joins_what_a_template_refuses(woq, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ raise_exception('Start with a system message') }}")
    assert "joined as plain text" in woq("quantize", folder, "--method", "quick").err
    assert Checkpoint(tmp_path / "packed.safetensors").settings["method"] == "quick"
