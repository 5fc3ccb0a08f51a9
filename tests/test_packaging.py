"""Each way of installing woq, run outside the checkout. These are slow: `make test-packaging` runs them."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.packaging
ROOT = Path(__file__).parent.parent


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """`build` makes the wheel from the sdist, so this shows that the sdist is whole."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return folder


@pytest.mark.parametrize("origin", ["*.whl", "*.tar.gz", "git"])
def test_an_installed_woq_runs_on_its_own(origin, dist, llama, tmp_path):
    requirement = f"git+{ROOT.as_uri()}" if origin == "git" else next(dist.glob(origin))
    call(sys.executable, "-m", "venv", "--without-pip", environment := tmp_path / "environment")
    python, woq = environment / "bin/python", environment / "bin/woq"
    # Dependencies come from this environment, whose own editable woq is out of reach: .pth files don't chain.
    site = Path(call(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    call(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement)
    assert str(site) in call(python, "-c", "import woqtool._native as native; print(native.__file__)")
    call(woq, "quantize", llama)
    scores = json.loads(call(woq, "eval", "--task", "fidelity", "--limit", 1, "--source", llama, "--json"))
    assert 0 < scores["results"]["fidelity"]["kl"] < 0.2
    call(woq, "init")
    assert (tmp_path / "smoke.yaml").read_text() == (ROOT / "recipes/smoke.yaml").read_text()
    assert "Verified" in call(woq, "inspect", ROOT / "tests/fixtures/v1.safetensors", "--verify")
