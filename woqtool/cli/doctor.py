from typing import Any

import typer

from woqtool.base.text import human_bytes
from woqtool.cli import options
from woqtool.cli.output import print_facts, print_json, say
from woqtool.runtime.doctor import examine


def doctor(json: options.Json = False, debug: options.Debug = False) -> None:
    """Show what this machine has and what woq will use, and test the kernels."""
    found = examine()
    if json:
        print_json(found)
    else:
        cores = ", ".join(f"{count} {kind}" for kind, count in found["cores"].items())
        quota = f"; a quota of {found['cpu_quota']:g} CPUs" if found["cpu_quota"] else ""
        unbuilt = ", ".join(found["unbuilt_isas"])
        results = (
            f"{isa} {result if result == 'passed' else f'FAILED: {result}'}"
            for isa, result in found["self_test"].items()
        )
        print_facts(
            {
                "woq": found["version"],
                "CPU": found["cpu"],
                "Cores": f"{cores}; {found['logical_cpus']} logical; NUMA nodes: {found['numa_nodes']}{quota}",
                "Memory": f"{human_bytes(found['available_memory'])} available",
                "Usable ISAs": ", ".join(found["isas"])
                + (f"; the compiler was too old for {unbuilt}" if unbuilt else ""),
                **{f"Auto {name}": f"{found['auto'][name]}: {reason}" for name, reason in found["reasons"].items()},
                "Devices": "; ".join(map(_describe, found["devices"])),
                "SYCL": found["sycl"],
                "Self-test": "; ".join(results) or "only the scalar kernels run here, and they are the reference",
            }
        )
        say("\n# Kubernetes nodes like this one, by node-feature-discovery's labels")
        say("nodeSelector:" if found["node_labels"] else "nodeSelector: {}")
        for label, value in found["node_labels"].items():
            say(f'  {label}: "{value}"')
    raise typer.Exit(0 if found["passed"] else 1)


def _describe(device: dict[str, Any]) -> str:
    if device["device"] == "cpu":
        return "cpu"
    return f"{device['device']}: {device['name']} ({device['kind']}, {human_bytes(device['memory'])})"
