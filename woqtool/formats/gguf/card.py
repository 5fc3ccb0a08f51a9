"""The model card of a folder of GGUFs that have passed the gate."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from woqtool.base.text import (
    describe_runtime,
    figure,
    human_bytes,
    markdown_table,
    markdown_text,
    printable,
    without_locations,
)
from woqtool.formats.card import accuracy_section, header, publishable, settings_section
from woqtool.storage.checkpoint.format import source_name

PLOT, SUMS = "size-against-kl.svg", "SHA256SUMS"
KL_METRICS = ("chat_fidelity.kl", "fidelity.kl", "long_fidelity.kl")
USAGE = """```sh
llama-server -m {file}
```

```sh
ollama create {name} -f {modelfile} && ollama run {name}
```"""
MTP_USAGE = """`{mtp}` is the model's block for multi-token prediction, with which llama.cpp guesses tokens ahead.
It was not scored.

```sh
llama-server -m {file} -md {mtp} --spec-type draft-mtp
```"""

Gate = Mapping[str, Any]  # a variant in report.json, with the run's `recipe`, `baseline` and `passages`


@dataclass(frozen=True)
class ShippedFile:
    """Its names must be safe in a shell."""

    label: str  # its type
    sums: Mapping[str, str]  # the SHA-256 of each part, by name
    modelfile: str
    settings: Mapping[str, Any]
    gate: Gate
    notes: Sequence[str] = ()  # plain text on how Ollama differs from the source

    @property
    def name(self) -> str:
        return next(iter(self.sums))


@dataclass(frozen=True)
class Card:
    source: Mapping[str, Any]
    files: Sequence[ShippedFile]  # from the smallest
    references: Sequence[Gate] = ()
    name: str | None = None
    licence: str | None = None  # if the publisher states one
    prompt: str | None = None  # the chat template's output, with placeholders
    kv_cache: tuple[int, int] | None = None  # a context, and the bytes of its KV cache
    mtp: Mapping[str, str] = field(default_factory=dict)  # the SHA-256 of the file for multi-token prediction, by name

    @property
    def kl_metrics(self) -> list[str]:
        return [metric for metric in KL_METRICS if all(score_of(x.gate, metric) is not None for x in self.files)]

    @property
    def has_plot(self) -> bool:
        return bool(self.kl_metrics) and len(self.files) + len(self.references) > 1

    def text(self) -> str:
        files, verb = self.files, "quantized" if all(file.settings for file in self.files) else "checked"
        sizes = [human_bytes(file.gate["file_bytes"]) for file in files]
        what = f"{len(files)} GGUFs, from {sizes[0]} to {sizes[-1]}" if files[1:] else f"One GGUF of {sizes[0]}"
        blocks = header(self.source, "gguf", "gguf", f"{what}, {verb} with woq.", self.name, self.licence)
        if commit := self.source.get("commit"):
            blocks.append(
                publishable(
                    f"The source is {self.source.get('hub_id') or source_name(self.source)} at commit {commit}."
                )
            )
        blocks += [*self._choice(), *self._usage(), *self._prompt_format(), "## Accuracy"]
        for file in files:
            runtime = publishable(describe_runtime(file.gate["runtime"]))
            details = [*accuracy_section(file.gate, "This file", runtime), *settings_section(file.settings)[1:]]
            blocks += [f"### {markdown_text(file.label)}", *details] if files[1:] else details
        blocks += [
            "## Checksums",
            f"`sha256sum -c --ignore-missing {SUMS}` checks the files that you have.",
            _fenced(self.sums()),
        ]
        return "\n\n".join(blocks) + "\n"

    def sums(self) -> str:
        every = [*(file.sums for file in self.files), self.mtp]
        return "".join(f"{digest}  {name}\n" for sums in every for name, digest in sums.items())

    def _choice(self) -> list[str]:
        metrics, cache_bytes = self.kl_metrics, self.kv_cache[1] if self.kv_cache else 0

        def row(name: str, gate: Gate) -> list[str]:
            sizes = (gate["file_bytes"], gate["file_bytes"] + cache_bytes)
            return [name, *map(human_bytes, sizes), *(figure(score_of(gate, metric)) for metric in metrics)]

        cache = f"the file and a 16-bit KV cache for {self.kv_cache[0]:,} tokens" if self.kv_cache else "the file alone"
        advice = f"Take the largest file that fits. Memory is for {cache}, and the runtime's own buffers add to it."
        advice += " A lower KL divergence is closer to the source model." if metrics else ""
        headings = ("File", "Size", "Memory", *metrics)
        blocks = [
            "## Which file to take",
            advice,
            markdown_table(headings, [row(x.name, x.gate) for x in self.files], 1),
        ]
        if self.references:
            rows = [row(reference_name(gate), gate) for gate in self.references]
            blocks += [
                "For comparison, these other files were scored in the same way.",
                markdown_table(headings, rows, 1),
            ]
        return blocks + ([f"![KL divergence against size]({PLOT})"] if self.has_plot else [])

    def _usage(self) -> list[str]:
        file = self.files[len(self.files) // 2]
        usage = USAGE.format(file=file.name, name=file.name.removesuffix(".gguf").lower(), modelfile=file.modelfile)
        from_hub = f"From the Hub, `llama-server -hf OWNER/REPO:{file.label}` does the same as the first line."
        notes = dict.fromkeys(note for file in self.files for note in file.notes)
        guessing = [MTP_USAGE.format(file=file.name, mtp=name) for name in self.mtp]
        return ["## Usage", usage, *([from_hub] if self.files[1:] else []), *guessing, *map(markdown_text, notes)]

    def _prompt_format(self) -> list[str]:
        return (
            ["## Prompt format", "The files hold this as their chat template.", _fenced(self.prompt)]
            if self.prompt
            else []
        )


def score_of(gate: Gate, metric: str) -> float | None:
    task, _, name = metric.rpartition(".")
    return gate["results"].get(task, {}).get(name)


def reference_name(gate: Gate) -> str:
    return without_locations(gate["name"]) + (" (its audit found faults)" if gate["findings"] else "")


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([fence, *map(printable, text.splitlines()), fence])
