"""Each way of installing woq, run outside the checkout. These are slow: `make test-packaging` runs them."""

import json
import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.packaging
ROOT = Path(__file__).parent.parent


def call(*command, simd="ON", **options):
    unoptimized = os.environ | {"SKBUILD_CMAKE_DEFINE": f"CMAKE_CXX_FLAGS_RELEASE=-O0;WOQ_SIMD={simd}"}  # for speed
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=unoptimized, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """`build` makes the wheel from the sdist, so this shows that the sdist is whole."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return folder


@pytest.mark.parametrize("origin", ["*.whl", "git"])
def test_an_installed_woq_runs_on_its_own(origin, dist, llama, tmp_path):
    requirement = f"git+{ROOT.as_uri()}" if origin == "git" else next(dist.glob(origin))
    call(sys.executable, "-m", "venv", "--without-pip", environment := tmp_path / "environment")
    python, woq = environment / "bin/python", environment / "bin/woq"
    # Dependencies come from this environment, whose own editable woq is out of reach: .pth files don't chain.
    site = Path(call(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    call(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement, simd="OFF")
    assert str(site) in call(python, "-c", "import woqtool._native as native; print(native.__file__)")
    assert all((site / f"woqtool/calibration/{name}_text.jsonl").is_file() for name in ("quick", "broad"))
    call(woq, "quantize", llama)
    scores = json.loads(call(woq, "eval", "--task", "fidelity", "--limit", 1, "--source", llama, "--json"))
    assert 0 < scores["results"]["fidelity"]["kl"] < 0.2
    call(woq, "init")
    assert (tmp_path / "smoke.yaml").read_text() == (ROOT / "recipes/smoke.yaml").read_text()
    assert "Verified" in call(woq, "inspect", ROOT / "tests/fixtures/v1.safetensors", "--verify")


def test_an_isa_that_the_assembler_lacks_is_left_out_with_a_notice(tmp_path):
    """As binutils 2.35 lacks AVX-VNNI, under a compiler that knows its flag."""
    if platform.machine() != "x86_64":
        pytest.skip("needs x86-64")
    assembler = tmp_path / "old/as"
    assembler.parent.mkdir()
    assembler.write_text(
        '#!/bin/sh\nfor a; do case $a in *.s) grep -q "{vex}" "$a" && exit 1;; esac; done\nexec as "$@"\n'
    )
    assembler.chmod(0o755)
    cmake = Path(sys.executable).with_name("cmake")
    options = [
        "-DWOQ_PYTHON=OFF",
        "-DWOQ_TESTS=ON",
        f"-DCMAKE_CXX_FLAGS=-B{assembler.parent}",
        "-DCMAKE_CXX_FLAGS_RELEASE=",
    ]
    configured = subprocess.run([cmake, "-S", ROOT, "-B", "b", *options], capture_output=True, text=True, check=True)
    assert "avx_vnni kernels are left out" in configured.stderr and "avx512" not in configured.stderr
    call(cmake, "--build", "b", "--parallel", 2, "--target", "rounding_test")
    call("b/tests/native/rounding_test")
