"""Prints a checkpoint's summary, for `inspect` and `quantize` alike."""

import re
from collections import defaultdict
from typing import Any

from woqtool.base.text import human_bytes, some_of
from woqtool.cli.output import print_table


def source_name(source: dict[str, Any]) -> str:
    if "imported" in source:
        return f"imported from {source['imported']} ({source.get('class')})"
    merged = f", with the adapter in {_place(source['adapter'])}" if "adapter" in source else ""
    return f"{_place(source)} ({source.get('class')}){merged}"


def _place(named: dict[str, Any]) -> str:
    if "hub_id" in named:
        return f"{named['hub_id']} at {str(named.get('commit'))[:12]}"
    return f"the folder {named.get('folder')}"


def settings_line(settings: dict[str, Any]) -> str:
    values = {key: " ".join(map(str, value)) if isinstance(value, list) else value for key, value in settings.items()}
    if values.get("scheme") == "asym":
        values.pop("sym_range", None)
    return ", ".join(f"{key.replace('_', '-')} {value}" for key, value in values.items() if value not in ("", None))


def size_facts(summary: dict[str, Any]) -> dict[str, str]:
    parts = ", ".join(
        f"{part.replace('_', ' ')} {human_bytes(size)}" for part, size in summary["bytes"].items() if size
    )
    bits = summary["bits_per_weight"]
    facts = {
        "Size": f"{human_bytes(summary['file_bytes'])} ({summary['file_bytes']:,} bytes): {parts}",
        "Parameters": f"{summary['parameters']:,}",
        "Bits per weight": f"{bits:.3f} in the block linears, with scales and zero points"
        if bits
        else "no block linear is quantized",
    }
    for key, heading in (("float_matrices", "Left as floats"), ("ignored", "Kept, but unused")):
        if summary[key]:
            facts[heading] = some_of(list(dict.fromkeys(map(_pattern, summary[key]))), 8)
    return facts


def print_layers(summary: dict[str, Any], every: bool) -> None:
    """Prints a table of the layers. Unless `every` is set, layers that differ only in their block share a row."""
    groups = defaultdict(list)
    for name, layer in summary["layers"].items():
        scheme = layer.get("type") or f"int{layer['bits']} {layer['scheme']}"
        scheme += ", act-order" if layer.get("permuted") else ""
        shape = "x".join(map(str, layer["shape"]))
        key = name if every else _pattern(name), shape, scheme, layer.get("group_size", ""), layer["method"]
        groups[key].append(layer)
    rows = (
        (*key, len(layers), f"{layers[0]['bits_per_weight']:.2f}", human_bytes(len(layers) * layers[0]["bytes"]))
        for key, layers in groups.items()
    )
    print_table(("Layer", "Shape", "Scheme", "Group", "Method", "Count", "Bits", "Size"), rows, text_columns=3)


def print_exports(exports: dict[str, dict[str, Any]]) -> None:
    rows = (
        (name, found["fit"], human_bytes(found["bytes"]) if found["bytes"] else "", " ".join(found["remarks"]))
        for name, found in exports.items()
    )
    print_table(("Export", "Fit", "Size", "Remarks"), rows, text_columns=4)


def _pattern(name: str) -> str:
    """Replaces the block's and the expert's numbers in a layer's name by `*`."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)
