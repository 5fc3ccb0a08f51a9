import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

import woqtool
from tests import families, faults, oracles, tiny
from tests.engines.native.test_cpu import LENGTH, MODELS, TOKENS, in_pieces, native, save
from woqtool.engines.interface import Decoding
from woqtool.engines.sampling import Sampling
from woqtool.runtime import device_matrix, sycl

GREEDY = Sampling().to_transformers()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By name: a checkpoint, and what transformers computes from it in float64 at each step that the decoder traces."""
    made = {}

    def get(name):
        if name not in made:
            number = list(MODELS).index(name)
            folder = save(MODELS[name][0], tmp_path_factory.mktemp("model") / "model", **MODELS[name][1])
            options = {"bits": (2, 3, 4, 8)[number % 4], "scheme": ("asym", "sym")[number // 4 % 2]}
            path = woqtool.quantize(folder, folder / "packed", group_size=64, **options).path
            model, steps = oracles.dequantized_model(folder, path).double(), []
            for module_name, module in model.named_modules():
                if module_name.endswith(("o_proj", "out_proj", "attn.c_proj")) or type(module).__name__.endswith(
                    ("Layer", "Block")
                ):
                    module.register_forward_pre_hook(lambda _, inputs: steps.append(inputs[0].reshape(LENGTH, -1)))
            made[name] = path, steps, model(torch.tensor([TOKENS])).logits[0]
        return made[name]

    return get


@pytest.mark.parametrize("name", MODELS)
def test_every_step_of_every_family_matches_float64(device, sub_group, models, name):
    path, steps, logits = models(name)
    engine = native(path, device=device, compute="fp32")
    hidden = np.empty((200, engine.decoder.head_shape[1]), np.float32)
    seen = engine.decoder.forward([(engine.decoder.new_cache(200), TOKENS[:200], 200)], hidden, traced=True)
    assert len(steps) == 4
    for actual, expected in zip(seen, steps, strict=False):
        assert oracles.relative_error(actual.reshape(200, -1), expected[:200]) < 1e-4
    assert oracles.relative_error(in_pieces(engine, [270, 1, 1, 5]), logits) < 1e-4


@pytest.mark.parametrize("name", families.MODELS)
def test_a_family_matches_transformers_or_is_refused_by_name(woq, device, tmp_path, name):
    folder = families.save(name, tmp_path / "model")
    path = woqtool.quantize(folder).path
    if not families.runs_on_sycl(name):
        woq("generate", "--prompt", "a", "--device", device, "--engine", "native").fails(2, "SYCL")
        return
    expected = oracles.dequantized_model(folder, path, families.auto_class(name))(torch.tensor([TOKENS])).logits[0]
    engine = native(path, device=device, compute="fp32")
    assert oracles.relative_error(engine.logits(engine.hidden([TOKENS], [LENGTH])), expected) < 2e-4


def test_log_probabilities_and_argmax_match_float64(device, sub_group, models):
    path, _, logits = models("llama")
    engine = native(path, device=device, compute="fp32")
    rows, tokens = np.arange(150) // 2, np.array(TOKENS[:150])
    values, best = engine.score(engine.hidden([TOKENS[:75]], [75]), rows, tokens)
    np.testing.assert_allclose(values, logits.log_softmax(1)[rows, tokens], atol=1e-4)
    np.testing.assert_array_equal(best, logits.argmax(1)[rows])


@pytest.mark.parametrize("compute", ["auto", "int8", "bf16"])
def test_batches_larger_than_the_context_and_shared_starts(device, models, compute):
    path = models("qwen3")[0]
    sequences = [TOKENS[:30], [*TOKENS[:30], 5, 6], [*TOKENS[:30], 7], TOKENS[50:160], TOKENS[3:20]]
    scored = [1, 3, 2, 4, 17]
    expected = native(path, compute="fp32").hidden(sequences, scored)
    for context in (40, 320):
        actual = native(path, device=device, compute=compute, context=context).hidden(sequences, scored)
        assert oracles.relative_error(actual, expected) < (0.01 if compute == "auto" else 0.1)


def test_generation_writes_the_cpus_tokens(device, models):
    path, prompts = models("gpt2")[0], [TOKENS[start : start + 3 + start % 5] for start in range(70)]
    engines = [native(path, device=where, compute="fp32") for where in ("cpu", device)]
    for sampling in (GREEDY, Sampling(0.8, 20).to_transformers()):
        expected, actual = (
            engine.generate(prompts, Decoding(6, lambda _, new: new[-1] % 7 == 0, sampling, 3)) for engine in engines
        )
        assert actual == expected


@pytest.mark.parametrize("name", ["llama", "opt, as 350m"])
def test_a_greedy_token_is_one_wait_a_few_bytes_and_no_allocation(device, models, name):
    engine, counts = native(models(name)[0], device=device), []
    engine.generate([TOKENS[:20]], Decoding(12, lambda *_: counts.append(engine.device.handle.counts())))
    for before, after in zip(counts, counts[1:], strict=False):  # noqa: RUF007
        assert (after.waits - before.waits, after.allocations - before.allocations) == (1, 0)
        assert 0 < after.copied_bytes - before.copied_bytes <= 20


@pytest.mark.parametrize("name", MODELS)
def test_the_plan_is_what_is_allocated(device, models, name, tmp_path):
    path, handle = models(name)[0], sycl.open_device(device).handle
    if name in ("gpt2", "opt, as 350m"):
        path = woqtool.quantize(path.parent, head_bits="none", skip="*.0.*").path
    for compute in ("auto", "fp32", "int8"):
        gc.collect()
        before = handle.counts().allocated_bytes
        engine = native(path, device=device, compute=compute, context=100)
        assert handle.counts().allocated_bytes - before == engine.plan.total(100)
        del engine


def test_a_model_that_does_not_fit_is_refused_before_the_upload(woq, device, packed, monkeypatch):
    real = sycl.open_device(device)
    gc.collect()
    before = real.handle.counts()
    monkeypatch.setattr(sycl, "_open", lambda *_: replace(real, memory=before.allocated_bytes + 100_000))
    for engine in ("native", "torch"):
        woq("generate", packed, "--prompt", "The", "--device", device, "--engine", engine).fails(3, "needs", "100.0 kB")
    assert real.handle.counts().allocations == before.allocations


def test_the_commands(woq, device, llama, packed, passages, tmp_path):
    def both(*arguments):
        results = [woq(*arguments, "--device", where, "--compute", "fp32", "--json").json for where in ("cpu", device)]
        assert results[1]["runtime"]["device"] == device and results[1]["runtime"]["device_name"]
        return results

    other = woqtool.quantize(tiny.save("gpt_neox", tmp_path / "neox")).path  # the torch engine's
    for path in (packed, other):
        expected, actual = both("generate", path, "--prompt", "The", "--max-new-tokens", 16)
        assert actual["token_ids"] == expected["token_ids"]
    expected, actual = both("eval", packed, "--task", "lambada_openai", "--data", passages)
    assert actual["results"]["lambada_openai"] == pytest.approx(expected["results"]["lambada_openai"], rel=1e-4)
    assert both("bench", "model", packed, "--prompt-tokens", 8, "--new-tokens", 2, "--repeats", 1)[1]["device_bytes"]
    gemm = woq("bench", "gemm", "--shape", "256x256", "--rows", 32, "--device", f"cpu,{device}", "--no-peers", "--json")
    assert [result["device"] for result in gemm.json["results"]] == ["cpu", device]
    doctor = woq("doctor", "--json").json
    assert doctor["devices"][1]["device"] == "sycl:0" and doctor["self_test"]["sycl:0"] == "passed"
    woq("generate", packed, "--prompt", "The", "--device", "sycl:99").fails(3, "no device sycl:99", "sycl:0")
    woq("eval", llama, "--task", "fidelity", "--device", device).fails(2, "float model")


def test_the_gate_catches_a_fault_on_the_device_alone(woq, device, llama, packed, tmp_path, monkeypatch):
    assert woq("init", "cross-device").code == 0
    recipe = tmp_path / "cross-device.yaml"
    text = recipe.read_text().replace("distilbert/distilgpt2", str(llama)).replace("[2, 3, 4, 8]", "[3]")
    recipe.write_text(text.replace("sycl]", f'"{device}"]').replace("sycl}", f'"{device}"}}'))
    assert woq("run", recipe).code == 0
    assert woq("diagnose", packed, "--device", device).code == 0
    upload = device_matrix.upload_packed
    monkeypatch.setattr(device_matrix, "upload_packed", lambda d, w, *rest: upload(d, faults.zeros_ignored(w), *rest))
    faults.new_build(monkeypatch)
    on_cpu, on_device = woq("run", recipe, "--json").json["variants"]
    assert on_cpu["passed"] and not on_device["passed"] and len(on_device["findings"]) == 14
    assert {(f["stage"], f["pattern"]) for f in on_device["findings"]} == {("kernel", "zeros_ignored")}
    assert "scalar fp32" in on_device["findings"][0]["message"]


def test_values_beyond_the_fp16_cache_are_an_error_that_names_the_way_out(woq, device, tmp_path):
    model = tiny.build("llama")
    model.model.layers[0].self_attn.v_proj.weight.data *= 2.0**20
    woqtool.quantize(tiny.save(model, tmp_path / "model"))
    for command in (["generate", "--prompt", "a"], ["eval", "--task", "fidelity", "--limit", 1]):
        woq(*command, "--device", device).fails(2, "--compute fp32")
        assert woq(*command, "--device", device, "--compute", "fp32").code == 0


def test_a_gguf_of_floats_runs_on_the_device(llama, device):
    path = woqtool.quantize(llama, gguf_type="F16", head_bits="none").path
    cpu, sycl = (woqtool.Generator(path, compute="fp32", device=x).generate("Hi") for x in ("cpu", device))
    assert sycl.runtime["device"] == device and sycl.token_ids[:16] == cpu.token_ids[:16]
