import pytest

from woqtool.engine import hardware
from woqtool.engine.runtime import ISAS, RuntimeOptions
from woqtool.errors import InputError, MachineError


def test_auto_is_the_best_isa_and_int8_with_a_float_head():
    runtime = RuntimeOptions().resolve()
    assert (runtime.isa, runtime.compute, runtime.head_compute) == (hardware.usable_isas()[-1], "int8", "fp32")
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


def test_an_isa_that_the_cpu_lacks_is_an_error(monkeypatch):
    monkeypatch.setattr(hardware, "usable_isas", lambda: ["scalar"])
    with pytest.raises(MachineError, match="Choose among scalar"):
        RuntimeOptions(isa=ISAS[2]).resolve()
