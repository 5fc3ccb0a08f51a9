"""The pool inside a real process. tests/native/pool_test.cpp has the rest."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

SETUP = """
import os, signal, threading, time
import numpy as np
from woqtool import _native
from woqtool.runtime.matrix import Matrix
from woqtool.quant.scheme import Scheme

x = np.random.default_rng(0).standard_normal((512, 512), np.float32)
weight = Scheme(4, 32, False, "bf16").round("", x, "scalar", _native.ThreadTeam(1))
def product(threads, openmp=False):
    return Matrix(weight, "scalar", "fp32", _native.ThreadTeam(threads, openmp)).multiply(x[:64]).tobytes()
def tasks():
    return set(map(int, os.listdir("/proc/self/task")))
expected = product(1)
"""
SCENARIOS = {
    "fork, while another thread is inside a loop": """
import ctypes
ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
assert product(4, openmp=True) == expected
threading.Thread(target=lambda: [product(4) for _ in iter(int, 1)], daemon=True).start()
for _ in range(10):
    if os.fork() == 0:
        signal.alarm(30)
        os._exit(0 if product(4) == product(4, openmp=True) == expected else 1)
    assert os.wait()[1] == 0
os._exit(0)
""",
    "Ctrl-C": """
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
try:
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    while True:
        product(4)
except KeyboardInterrupt:
    assert product(4) == product(50) == product(2) == expected
""",
    "the GIL is released": """
import sys
sys.setswitchinterval(1000)  # so the other thread runs only while a call has let go
ran = []
gate = threading.Lock()
gate.acquire()
matrix = Matrix(weight, "scalar", "fp32", _native.ThreadTeam(1))
out = np.empty((512, 512), np.float32)
threading.Thread(target=lambda: (gate.acquire(), ran.append(1))).start()
gate.release()
for _ in range(200):
    if not ran:
        matrix.packed.multiply(x, None, out, "scalar", "fp32", matrix.team)
assert ran
""",
    "helpers keep to their homes, and sleep": """
before, home = tasks(), min(os.sched_getaffinity(0))
_native.place_helpers([[home]])
product(2)
(helper,) = tasks() - before
assert os.sched_getaffinity(helper) == {home}
while open(f"/proc/self/task/{helper}/stat").read().split()[2] != "S":
    time.sleep(0.01)
""",
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_pool(scenario):
    result = subprocess.run(
        [sys.executable, "-c", SETUP + SCENARIOS[scenario]], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
