import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import transformers
import yaml
from hypothesis import settings

import woqtool
from tests import tiny
from tests.chat_server import chat_model, chat_server
from woqtool.base.progress import notice_once
from woqtool.cli.main import run

settings.register_profile("woq", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("woq")

DATA_DIR = os.environ.get("WOQ_DATA_DIR")
SETTINGS = ("WOQ_DATA_DIR", "WOQ_ISA", "WOQ_THREADS", "WOQ_SERVER_TIMEOUT", "GITHUB_STEP_SUMMARY")
SETTINGS += ("WOQ_API_KEY", "WOQ_TARGET_API_KEY")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in an empty folder, with none of the user's settings and no network."""
    from huggingface_hub import constants

    monkeypatch.chdir(tmp_path)
    notice_once.cache_clear()  # An earlier test may have used up a notice that this one expects.
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WOQ_CACHE_DIR", str(tmp_path / ".cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def data_dir():
    if not DATA_DIR:
        pytest.skip("needs LAMBADA and WikiText-2: set WOQ_DATA_DIR")
    return Path(DATA_DIR)


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def fails(self, code, *phrases):
        """An error is one line, with its cause."""
        assert self.code == code, self.err
        message = self.err[self.err.index("Error: ") :].strip()
        assert "\n" not in message
        assert "Unexpected" not in message
        for phrase in phrases:
            assert phrase in message


@pytest.fixture
def woq(capsys):
    """Runs the command line in this process, which spares the imports."""

    def call(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return Result(code, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny float model. Tests that change it take a copy."""
    return tiny.save("llama", tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="session")
def packed(llama):
    """Its checkpoint, beside it."""
    return woqtool.quantize(llama, llama.parent / "llama.safetensors").path


@pytest.fixture(scope="session")
def passages(tmp_path_factory):
    """Data in LAMBADA's form."""
    path = tmp_path_factory.mktemp("data") / "passages.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in tiny.sentences(24)))
    return path


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """A tiny float model whose rows hold GGUF's blocks of 256."""
    folder = tmp_path_factory.mktemp("wide") / "wide"
    return tiny.save("llama", folder, hidden_size=256, intermediate_size=256, initializer_range=0.05)


@pytest.fixture(scope="session")
def ours(wide):
    """Its GGUF, beside it."""
    return woqtool.quantize(wide, wide.parent / "ours.gguf", gguf_type="Q4_K").path


@pytest.fixture
def recipe(llama, tmp_path):
    """Writes recipe.yaml for the tiny model. A section set to None is left out."""

    def write(**sections):
        defaults = {
            "model": str(llama),
            "eval": {"tasks": ["fidelity"], "limit": 6, "context": 64},
            "gates": [{"metric": "fidelity.kl", "max": 5}],
        }
        content = {key: value for key, value in (defaults | sections).items() if value is not None}
        (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
        return path

    return write


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    """A tiny float model for a server to chat with. Its GGUF is beside it, as chatty.gguf."""
    folder = chat_model(tmp_path_factory.mktemp("chatty") / "chatty")
    woqtool.quantize(folder, folder.with_suffix(".gguf"), gguf_type="Q4_0")
    return folder


@pytest.fixture(scope="session")
def chatty_decoded(chatty):
    """That GGUF as transformers itself decodes it."""
    return transformers.AutoModelForCausalLM.from_pretrained(chatty.parent, gguf_file="chatty.gguf", dtype="float32")


@pytest.fixture
def deployed(chatty_decoded, monkeypatch):
    """A server of that GGUF. Its answers are kept short, and failed requests are retried at once."""
    monkeypatch.setattr("woqtool.engines.remote.client.WAITS", (0,) * 5)
    for module in ("audit.deployment.probes", "evaluation.chat_fidelity", "evaluation.long_fidelity"):
        monkeypatch.setattr(f"woqtool.{module}.ANSWER_TOKENS", 8)
    with chat_server(chatty_decoded) as server:
        yield server
