"""A real Ray cluster of two nodes on loopback, which share no cache."""

import socket

import pytest

from woqtool.gate import results
from woqtool.gate.executors.worker import Worker
from woqtool.runtime.hardware import features_of, usable_isas

cluster_utils = pytest.importorskip("ray.cluster_utils")
cluster = pytest.importorskip("woqtool.gate.executors.ray")


@pytest.fixture
def nodes(monkeypatch, tmp_path):
    """`add(**environment)` starts another."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Even so, Ray's head reports that it is off, and without a cluster's config it asks cloud metadata servers.
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 1\n")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or other tests starve its workers
    # Otherwise Ray swaps 127.0.0.1 for an outside address.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    started = cluster_utils.Cluster()

    def add(**environment):
        environment["WOQ_CACHE_DIR"] = str(tmp_path / f"cache{len(started.list_all_nodes())}")
        return started.add_node(node_ip_address="127.0.0.1", include_dashboard=False, env_vars=environment)

    started.add = add
    try:
        add()
        yield started
    finally:
        started.shutdown()


@pytest.mark.peers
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
    second = nodes.add(WOQ_CACHE_MAX_GB="0")  # it may keep nothing but the files of the work in hand
    monkeypatch.setenv("WOQ_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr(results, "SHARD_CHARACTERS", 400)
    run, shards = cluster._NodeHandle.run, []

    def kill_on_the_way(member, name, *arguments):
        if name == "work" and arguments[0] in (Worker.answer.__name__, Worker.compare.__name__):
            shards.append(member.id)
            if member.id == second.node_id and shards.count(member.id) == 5:
                second.kill_all_processes(check_alive=False)
        return run(member, name, *arguments)

    monkeypatch.setattr(cluster._NodeHandle, "run", kill_on_the_way)
    spread = woq("run", path, "--ray", nodes.address, "--json")
    assert "was lost" in spread.err and len(set(shards)) == 2 and len(shards) > 20
    assert spread.code == local.code == 1
    for here, there in zip(local.json["variants"], spread.json["variants"], strict=True):
        assert (there["status"], there["checkpoint"], there["findings"]) == (here["status"], here["checkpoint"], [])
        assert there["results"]["lambada_openai"] == here["results"]["lambada_openai"]
        for metric in ("kl", "kl_p99", "top1"):  # torch's sums in the float model depend on its batch
            assert there["results"]["fidelity"][metric] == pytest.approx(here["results"]["fidelity"][metric], rel=1e-4)
        assert there["nodes"] and all(name.startswith("127.0.0.1 (") for name in there["nodes"])
    assert spread.json["tested"] == local.json["tested"]
    assert "Ran on 127.0.0.1" in (tmp_path / "woq-report/report.md").read_text()
    assert list((tmp_path / "cache0").rglob("model.safetensors"))  # it was sent


@pytest.mark.skipif(len(usable_isas()) < 2, reason="needs two ISAs")
def test_a_variant_goes_only_where_its_hardware_is(woq, recipe, nodes):
    nodes.add(WOQ_ISA="scalar")
    best = usable_isas()[-1]
    absent = "neon" if "avx2" in usable_isas() else "amx"
    variants = [{"isa": best, "bits": bits} for bits in (3, 4)] + [{"isa": absent}, {"compute": "bf16"}]
    variants += [{"bits": bits} for bits in (2, 3, 4, 8)]
    result = woq("run", recipe(variants=variants), "--ray", nodes.address, "--json")
    first, second, nowhere, bf16, *anywhere = result.json["variants"]
    assert {variant["runtime"]["isa"] for variant in anywhere} == {"scalar", best}
    assert first["nodes"] == second["nodes"] and len(first["nodes"]) == 1 and first["runtime"]["isa"] == best
    assert (result.code, nowhere["status"]) == (3, "error")
    assert result.err.index(f"isa={absent} can't run: No node") < result.err.index("Variant 1")
    assert bf16["nodes"] == (first["nodes"] if "AVX512BF16" in features_of(best) else [])


def test_a_wrong_address_fails_at_once(woq, recipe):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        woq("run", recipe(), "--ray", f"127.0.0.1:{closed.getsockname()[1]}").fails(3, "Nothing answers")
    woq("run", recipe(), "--ray", "head").fails(2, "HOST:PORT")
