"""The bundled recipe's commands, on a real model and the real llama-server and Ollama."""

import pytest
import yaml
from huggingface_hub import constants

from tests.ggufs import needs_llama_cpp
from tests.ollama import needs_ollama
from woqtool.cli.init import RECIPES

pytestmark = pytest.mark.peers


@pytest.mark.parametrize(
    ("name", "fault", "patterns"),
    [
        pytest.param("llama-server", "", [], marks=needs_llama_cpp),
        pytest.param("llama-server", "--rope-freq-base 10000", ["grows_with_position", None], marks=needs_llama_cpp),
        pytest.param("ollama", "", [], marks=needs_ollama),
    ],
)
def test_a_real_server_is_gated(woq, recipe, monkeypatch, tmp_path, name, fault, patterns):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    bundled = yaml.safe_load((RECIPES / "gate-deployment.yaml").read_text())
    file, server = (next(x for x in bundled["variants"] if x["name"] == wanted) for wanted in ("file", name))
    # Each server gets one thread, since theirs spin while they wait, and other tests run beside this one.
    launch = server["launch"].replace("ollama create", "echo PARAMETER num_thread 1 >> {modelfile}; ollama create")
    server["launch"] = f"HOME={tmp_path} OLLAMA_NO_CLOUD=1 LLAMA_ARG_THREADS=1 {launch} {fault}"
    settings = {"tasks": ["chat_fidelity"], "limit": 4, "context": 256, "threads": 1}
    variants = [file | {"engine": "torch"}, server]
    path = recipe(model=bundled["model"], variants=variants, eval=settings, gates=bundled["gates"][:1])
    result = woq("run", path, "--allow-code", "--json")
    report = result.json["variants"][1]
    assert report["runtime"]["server"].lower() == name and report["deployment"]["compared"] > 800, report["reason"]
    assert result.code == bool(patterns) and len(report["findings"]) == bool(patterns)
    assert all(finding["pattern"] in patterns for finding in report["findings"])
    assert (report["results"]["chat_fidelity"]["kl"] > 0.01) == bool(patterns)
