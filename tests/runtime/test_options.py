import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from tests import faults
from woqtool import _native
from woqtool.base.errors import InputError, MachineError
from woqtool.base.progress import notice_once
from woqtool.runtime import hardware, selftest
from woqtool.runtime.options import ISAS, RuntimeOptions


def test_auto_is_the_best_isa_and_int8_with_a_float_head():
    runtime = RuntimeOptions().resolve()
    assert (runtime.isa, runtime.compute, runtime.head_compute) == (hardware.usable_isas()[-1], "int8", "int8x2")
    assert RuntimeOptions(compute="int8").resolve().head_compute == "int8"


def test_the_environment_stands_in_for_options(monkeypatch):
    monkeypatch.setenv("WOQ_ISA", "Scalar")
    monkeypatch.setenv("WOQ_THREADS", "5")
    runtime = RuntimeOptions().resolve()
    assert (runtime.isa, runtime.threads) == ("scalar", 5)
    assert RuntimeOptions(threads=3).resolve().threads == 3


@pytest.mark.parametrize(("name", "value"), [("WOQ_ISA", "sse9"), ("WOQ_THREADS", "0"), ("WOQ_THREADS", "many")])
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=name):
        RuntimeOptions().resolve()


def test_bf16_without_its_instructions_says_that_it_is_slow(woq, packed):
    notice_once.cache_clear()
    result = woq("eval", packed, "--task", "fidelity", "--limit", 1, "--compute", "bf16", "--isa", "scalar", "--json")
    assert "slower" in result.err and result.json["runtime"]["compute"] == "bf16"


@pytest.fixture
def untried_and_wrong(monkeypatch):
    """The best ISA here has never run on hardware, and ignores zero points."""
    *_, next_best, best = (None, *hardware.usable_isas())
    if next_best is None:
        pytest.skip("needs a CPU with a vector ISA")
    copied = ("name", "base", "features", "supported", "usable")
    table = [
        SimpleNamespace(**{key: getattr(i, key) for key in copied}, run_on_hardware=i.name != best)
        for i in _native.all_isas()
    ]
    monkeypatch.setattr(_native, "all_isas", lambda: table)
    faults.break_kernel(monkeypatch, faults.zeros_ignored, lambda isa, compute: isa == best)
    selftest.disagreement.cache_clear()
    notice_once.cache_clear()
    yield best, next_best
    selftest.disagreement.cache_clear()


def test_an_untried_isa_that_disagrees_is_named_and_passed_over(woq, packed, llama, tmp_path, untried_and_wrong):
    best, next_best = untried_and_wrong
    result = woq("eval", packed, "--task", "fidelity", "--limit", 1, "--json")
    assert f"The {best} kernels disagree" in result.err
    assert result.json["runtime"]["isa"] == next_best
    doctor = woq("doctor", "--json")
    assert (doctor.code, doctor.json["auto"]["isa"]) == (1, next_best)
    recipe = {"model": str(llama), "allow_skip": True, "eval": {"tasks": "fidelity", "limit": 1, "isa": best}}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    assert woq("run", "r.yaml", "--update-lock").code == 3


def test_doctor_agrees_with_the_kernels_own_account_of_the_cpu(woq):
    result = woq("doctor", "--json")
    assert result.code == 0
    assert set(result.json["self_test"].values()) <= {"passed"}
    assert result.json["devices"][0]["device"] == "cpu"
    assert yaml.safe_load(woq("doctor").out.partition("# Kubernetes")[2].partition("\n")[2]) == {
        "nodeSelector": result.json["node_labels"]
    }
    flags = hardware.read_setting(Path("/proc/cpuinfo")).split()
    for isa in ("avx2", "avx_vnni", "avx512_vnni", "avx512_bf16") if flags else ():
        label = f"feature.node.kubernetes.io/cpu-cpuid.{isa.upper().replace('_', '')}"
        assert (isa in flags) == (isa in result.json["isas"]) == (label in result.json["node_labels"])


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs qemu-user, on x86")
@pytest.mark.parametrize(
    ("cpu", "isas"), [("Nehalem", ["scalar"]), ("Haswell,-xsave", ["scalar"]), ("Haswell", ["scalar", "avx2"])]
)
@pytest.mark.peers
def test_an_old_cpu_meets_no_illegal_instruction(cpu, isas, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # It would force the host's kernels on the emulated CPU.
    script = (
        "from woqtool.runtime import hardware, selftest\n"
        "print(isas := hardware.usable_isas(), selftest.disagreement(isas[-1]))"
    )
    result = subprocess.run(["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == f"{isas} None\n", result.stderr


def test_an_isa_that_the_cpu_lacks_is_an_error(monkeypatch):
    monkeypatch.setattr(hardware, "usable_isas", lambda: ["scalar"])
    with pytest.raises(MachineError, match="Choose among scalar"):
        RuntimeOptions(isa=ISAS[2]).resolve()
