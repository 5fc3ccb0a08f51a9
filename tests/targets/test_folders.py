"""Other programs' folders, as they are."""

import importlib.util

import pytest

import woqtool
from woqtool.engines.torch.stock import StockEngine


@pytest.fixture(scope="module")
def made(llama):
    return woqtool.quantize(llama, llama.parent / "for-folders.safetensors", group_size=32, head_bits="none").path


def test_transformers_scores_a_folder_as_woq_scores_its_checkpoint(woq, llama, made, passages):
    woqtool.export(made, "their model", format="compressed-tensors")
    tasks, options = ["fidelity", "chat_fidelity", "lambada_openai"], {"limit": 4, "data": {"lambada_openai": passages}}
    result = woqtool.evaluate("their model", tasks, source=llama, baseline=made, compute="fp32", **options)
    assert result.runtime["engine"] == "transformers" and "compressed-tensors 0." in result.runtime["engine_version"]
    for task in tasks:
        name = "perplexity" if task == "lambada_openai" else "kl"
        assert result.results[task][name] == pytest.approx(result.baseline.results[task][name], rel=1e-3)
    woq("eval", "their model", "--task", "fidelity").fails(2, "--source")


@pytest.mark.parametrize("format", ["gptq", "awq", "compressed-tensors"])
def test_woqs_kernels_run_inspect_and_diagnose_any_of_them(woq, llama, made, format):
    woqtool.export(made, "theirs", format=format)
    scores = [woqtool.evaluate(x, "fidelity", source=llama, engine="native", limit=2).results for x in ("theirs", made)]
    assert scores[0]["fidelity"]["kl"] == pytest.approx(scores[1]["fidelity"]["kl"], rel=1e-3)
    assert woq("inspect", "theirs", "--json").json["layers"]["model.layers.0.mlp.up_proj"]["bits"] == 4
    assert woq("diagnose", "theirs", "--source", llama, "--engine", "native").code == 0
    if format != "compressed-tensors" and not importlib.util.find_spec("gptqmodel"):
        woq("eval", "theirs", "--task", "fidelity", "--source", llama).fails(3, "gptqmodel", "--engine native")


def test_a_loader_that_computes_otherwise_is_told_from_the_file(woq, llama, made, monkeypatch):
    woqtool.export(made, "theirs", format="compressed-tensors")
    assert woq("diagnose", "theirs", "--source", llama).code == 0
    load, name = StockEngine.of_folder, "model.layers.1.mlp.up_proj"

    def faulty(*arguments):
        engine = load(*arguments)
        engine.model.get_submodule(name).register_forward_hook(lambda _, __, output: output * 1.1)
        return engine

    monkeypatch.setattr(StockEngine, "of_folder", faulty)
    result = woq("diagnose", "theirs", "--source", llama, "--json")
    assert (result.code, [(x["stage"], x["layer"]) for x in result.json["findings"]]) == (1, [("runtime", name)])
