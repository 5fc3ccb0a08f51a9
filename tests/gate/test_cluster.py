"""A real Ray cluster of two nodes on loopback. They share no cache, and the second is held to the scalar kernels."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from woqtool.engine.hardware import features_of, usable_isas
from woqtool.gate import workbench
from woqtool.gate.worker import Worker

ray = pytest.importorskip("ray")
cluster = pytest.importorskip("woqtool.gate.cluster")
pytestmark = pytest.mark.xdist_group("cluster")

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray from looking for an outside address
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_AUTH_MODE": "disabled",
    "HF_HUB_OFFLINE": "1",
}


class Nodes:
    def __init__(self, folder):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.address, self.folder, self.processes = f"127.0.0.1:{self.port}", Path(folder), []

    def add(self, **environment):
        head = ["--head", f"--port={self.port}", "--include-dashboard=false", f"--temp-dir={self.folder}"]
        command = [Path(sys.executable).with_name("ray"), "start", "--block", "--node-ip-address=127.0.0.1"]
        command += ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=200000000", "--disable-usage-stats"]
        command += [f"--address={self.address}"] if self.processes else head
        cache, log = self.folder / f"cache{len(self.processes)}", self.folder / f"log{len(self.processes)}"
        clean = {name: value for name, value in os.environ.items() if not name.startswith("WOQ_")}
        with log.open("w") as output:
            variables = clean | QUIET | {"WOQ_CACHE_DIR": str(cache), "PYTHONUNBUFFERED": "1"} | environment
            self.processes.append(
                subprocess.Popen(command, env=variables, stdout=output, stderr=output, cwd=self.folder)
            )
        while "Ray runtime started" not in log.read_text():
            assert self.processes[-1].poll() is None, log.read_text()
            time.sleep(0.1)

    def kill(self, process):
        if process.poll() is None:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


@pytest.fixture
def nodes(monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:  # sockets need short paths
        started = Nodes(folder)
        try:
            started.add()
            yield started
        finally:
            for process in started.processes:
                started.kill(process)


def test_a_lost_node_changes_no_score_and_no_verdict(woq, recipe, passages, nodes, monkeypatch, tmp_path):
    path = recipe(
        matrix={"bits": [2, 4, 8]},
        eval={
            "tasks": ["lambada_openai", "fidelity"],
            "limit": 12,
            "context": 64,
            "data": {"lambada_openai": str(passages)},
        },
        gates=[{"metric": "fidelity.kl", "max": 0.1}],
    )
    local = woq("run", path, "--json")
    nodes.add()
    monkeypatch.setenv("WOQ_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr(workbench, "SHARD_CHARACTERS", 400)
    run, shards = cluster._Member.run, []

    def kill_on_the_way(member, name, *arguments):
        if name == "work" and arguments[0] in (Worker.answer.__name__, Worker.compare.__name__):
            shards.append(member.id)
            second = {node["NodeID"]: "node:__internal_head__" not in node["Resources"] for node in ray.nodes()}
            if second[member.id] and shards.count(member.id) == 5:
                nodes.kill(nodes.processes[1])
        return run(member, name, *arguments)

    monkeypatch.setattr(cluster._Member, "run", kill_on_the_way)
    spread = woq("run", path, "--ray", nodes.address, "--json")
    assert "was lost" in spread.err and len(set(shards)) == 2 and len(shards) > 20
    assert spread.code == local.code == 1
    for here, there in zip(local.json["variants"], spread.json["variants"], strict=True):
        assert (there["status"], there["checkpoint"], there["findings"]) == (here["status"], here["checkpoint"], [])
        assert there["results"]["lambada_openai"] == here["results"]["lambada_openai"]
        assert there["results"]["fidelity"] == pytest.approx(here["results"]["fidelity"], rel=1e-4)
        assert there["nodes"] and all(name.startswith("127.0.0.1 (") for name in there["nodes"])
    assert "Ran on 127.0.0.1" in (tmp_path / "woq-report/report.md").read_text()
    assert all(list((nodes.folder / f"cache{index}").rglob("model.safetensors")) for index in (0, 1))


@pytest.mark.skipif(len(usable_isas()) < 2, reason="needs two ISAs")
def test_a_variant_goes_only_where_its_hardware_is(woq, recipe, nodes):
    nodes.add(WOQ_ISA="scalar")
    best = usable_isas()[-1]
    absent = "neon" if "avx2" in usable_isas() else "amx"
    variants = [{"isa": best, "bits": bits} for bits in (3, 4)] + [{"isa": absent}, {"compute": "bf16"}]
    result = woq("run", recipe(variants=variants), "--ray", nodes.address, "--json")
    first, second, nowhere, bf16 = result.json["variants"]
    assert first["nodes"] == second["nodes"] and len(first["nodes"]) == 1 and first["runtime"]["isa"] == best
    assert (result.code, nowhere["status"]) == (3, "error")
    assert result.err.index(f"isa={absent} can't run: No node") < result.err.index("Variant 1")
    assert bf16["nodes"] == (first["nodes"] if "AVX512BF16" in features_of(best) else [])


def test_a_wrong_address_fails_at_once(woq, recipe):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        woq("run", recipe(), "--ray", f"127.0.0.1:{closed.getsockname()[1]}").fails(3, "Nothing answers")
    woq("run", recipe(), "--ray", "head").fails(2, "HOST:PORT")
