import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

import woqtool
from tests import tiny
from woqtool.cli.main import run

settings.register_profile("woq", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("woq")

DATA_DIR = os.environ.get("WOQ_DATA_DIR")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in an empty folder, with none of the user's settings and no network."""
    from huggingface_hub import constants

    monkeypatch.chdir(tmp_path)
    for name in ("WOQ_DATA_DIR", "WOQ_ISA", "WOQ_THREADS", "GITHUB_STEP_SUMMARY"):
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
