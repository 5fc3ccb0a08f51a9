"""`woq doctor`: this machine's hardware, the settings that woq chooses for it, and the kernels' self-tests."""

from collections import Counter
from importlib import metadata
from typing import Any

from woqtool.base.errors import MachineError
from woqtool.runtime import hardware, selftest, sycl, topology
from woqtool.runtime.options import RuntimeOptions

LABEL = "feature.node.kubernetes.io/cpu-cpuid."
UNLABELLED = ("F16C",)  # Kubernetes' node-feature-discovery makes no label for these by default.


def examine() -> dict[str, Any]:
    usable = hardware.usable_isas()
    failures = {isa: selftest.disagreement(isa) for isa in usable if isa != "scalar"}
    machine = topology.this_machine()
    runtime = RuntimeOptions().resolve()
    features = dict.fromkeys(feature for isa in usable for feature in hardware.features_of(isa))
    try:
        devices, sycl_state = sycl.list_devices(), "available"
    except MachineError as error:
        devices, sycl_state = [], str(error)
    failures |= {device["device"]: selftest.device_disagreement(device["device"]) for device in devices}
    best = next(isa for isa in reversed(usable) if not failures.get(isa))
    return {
        "version": metadata.version("woqtool"),
        "cpu": hardware.cpu_name(),
        "isas": usable,
        "unbuilt_isas": hardware.unbuilt_isas(),
        "cores": dict(Counter(core.kind for core in machine.cores)),
        "logical_cpus": sum(len(core.cpus) for core in machine.cores),
        "numa_nodes": len({core.node for core in machine.cores}),
        "cpu_quota": machine.quota,
        "available_memory": hardware.available_memory(),
        "auto": runtime.facts(),
        "reasons": {
            "isa": "the best that this CPU runs and that passes the self-test"
            if runtime.isa == best
            else "set by WOQ_ISA",
            "compute": "the fastest on every CPU; the head takes two int8 terms, since outliers would spoil one",
            "threads": _why_threads(runtime.threads, machine),
        },
        "devices": [{"device": "cpu", "name": hardware.cpu_name()}, *devices],
        "sycl": sycl_state,
        "self_test": {isa: failure or "passed" for isa, failure in failures.items()},
        "passed": not any(failures.values()),
        "node_labels": {LABEL + feature: "true" for feature in features if feature not in UNLABELLED},
    }


def _why_threads(threads: int, machine: topology.Topology) -> str:
    if threads != machine.default_threads:
        return "set by WOQ_THREADS"
    if threads < topology.Topology(machine.cores, None).default_threads:
        return f"the container's quota is {machine.quota:g} CPUs"
    return "one for each core in the affinity mask, low-power cores apart"
