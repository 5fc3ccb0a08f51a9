"""The `config`, `tokenizer` and `template` stages: do a checkpoint's embedded files say what the source's do?

The native engine reads the resolved files, and the torch engine and exports the published ones, so both are compared.
Another quantizer saves its files afresh, so of an imported checkpoint only their meaning counts.
"""

import codecs
import json
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from woqtool.audit.differences import Values, differences, finding_id, report, template_findings
from woqtool.audit.finding import Finding
from woqtool.base.errors import InputError, first_line
from woqtool.base.text import json_in
from woqtool.families.config_keys import INERT, JUDGED_IDLE
from woqtool.families.table import FAMILIES
from woqtool.locations.model_files import CONFIG, GENERATION_CONFIG, TEMPLATE_FILES, TOKENIZER_FILES, matching
from woqtool.sources.assets import Assets
from woqtool.sources.tokenizer import VARIED_TEXT
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.format import RESOLVED_TOKENIZER
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.tokenization.chat import JSON_HOMES, chat_templates
from woqtool.tokenization.embedded import PIPELINE, PUBLISHED
from woqtool.tokenization.interface import backend_of, stop_tokens

TOKEN_KEYS = {"bos_token_id", "eos_token_id", "pad_token_id"}


class FileAudit:
    def __init__(self, checkpoint: Checkpoint, source: Assets) -> None:
        self._checkpoint, self._source = checkpoint, source
        self._files = checkpoint.files()
        self._is_imported = "imported" in checkpoint.source
        self._resolved = checkpoint.files(fmt.RESOLVED)
        self._template_home = next(iter(matching(self._files, (*TEMPLATE_FILES, *JSON_HOMES))), "chat_template.jinja")
        self.configs_agree = False  # If the two embedded configs agree, one engine can be the other's oracle.

    def findings(self) -> list[Finding]:
        checks: list[tuple[str, str, Callable[[], Iterator[Finding]]]] = [
            ("config", CONFIG, self._configs),
            ("config", GENERATION_CONFIG, self._generation),
        ]
        if self._source.has_tokenizer:
            checks += [
                ("tokenizer", PUBLISHED, self._tokenizer_files),
                ("tokenizer", PUBLISHED, self._tokenizers),
                ("tokenizer", RESOLVED_TOKENIZER, self._rebuilt_tokenizer),
                ("template", self._template_home, self._templates),
                ("config", GENERATION_CONFIG, self._stop_tokens),
            ]
        found: dict[tuple[str, str | None], Finding] = {}
        for stage, name, check in checks:
            try:
                found |= {(finding.stage, finding.id): finding for finding in check()}
            except InputError as error:
                if not any(finding.id is None for finding in found.values()):  # Later errors follow from the first.
                    found[stage, None] = Finding(name, stage, first_line(error) + ".", "unreadable")
        return list(found.values())

    @cached_property
    def _assets(self) -> Assets:
        """The embedded files, as transformers reads them."""
        return self._source if self._files == self._source.files else Assets(self._files, str(self._checkpoint.path))

    @cached_property
    def _shipped_tokenizers(self) -> list[Any]:
        native = [self._checkpoint.tokenizer()] if RESOLVED_TOKENIZER in self._checkpoint.extents else []
        return [*native, self._assets.tokenizer]

    @property
    def _has_same_transformers(self) -> bool:
        key = "transformers_version"
        return json_in(self._resolved, CONFIG).get(key) == self._source.resolved_config.get(key)

    def _configs(self) -> Iterator[Finding]:
        harmless = (INERT | JUDGED_IDLE) - {"model_type", "vocab_size"}
        if not self._is_imported:
            harmless -= TOKEN_KEYS | {"tie_word_embeddings", "architectures"}  # Exports copy these keys.
        expected, published = self._source.resolved_config, self._assets.resolved_config
        changes = differences(expected, published, harmless)
        if self._is_imported and expected["model_type"] not in FAMILIES:  # Such a config still has its unused keys.
            classes = type(self._source.config), type(self._source.text_config)
            declared = {key for key in changes if any(hasattr(owner, key.rpartition(".")[2]) for owner in classes)}
            changes = {key: pair for key, pair in changes.items() if key in declared or None not in pair}
        yield from report(CONFIG, "config", changes)
        resolved = json_in(self._resolved, CONFIG) or published
        same_version = self._has_same_transformers
        stated = json_in(self._files, CONFIG)
        # A key that only the resolved config has either has no effect, or sends the model to the torch engine.
        keys = [key for key in published if key in resolved or key in stated or same_version]
        whole = self._assets.config_with_defaults  # Older files keep unused keys, also among RoPE's parameters.
        keys = [key for key in keys if resolved.get(key) != whole[key]]
        apart = differences({key: published[key] for key in keys}, {key: resolved.get(key) for key in keys}, harmless)
        self.configs_agree = not apart
        yield from report(fmt.RESOLVED + CONFIG, "config", apart, f"the embedded {CONFIG}")

    def _generation(self) -> Iterator[Finding]:
        harmless = INERT | {"do_sample", "max_length"} if self._is_imported else INERT - {"eos_token_id"}
        expected, found = (json_in(files, GENERATION_CONFIG) for files in (self._source.files, self._files))
        yield from report(GENERATION_CONFIG, "config", differences(expected, found, harmless))

    def _stop_tokens(self) -> Iterator[Finding]:
        def of(assets: Assets, config: Values) -> list[int]:
            settings = json_in(assets.files, GENERATION_CONFIG) or config
            return sorted(stop_tokens(settings.get("eos_token_id"), assets.tokenizer), key=str)

        expected = of(self._source, self._source.resolved_config)
        configs = filter(None, [self._assets.resolved_config, json_in(self._resolved, CONFIG)])
        found = next((tokens for config in configs if (tokens := of(self._assets, config)) != expected), expected)
        if found != expected:
            message = f"The model stops at the tokens {found}, and the source at {expected}."
            yield Finding(GENERATION_CONFIG, "config", message, "stop_tokens", finding_id("config", found))

    def _tokenizer_files(self) -> Iterator[Finding]:
        """Compares every tokenizer file, since exports also carry those that woq's engines don't read."""
        names = {*matching(self._files, TOKENIZER_FILES)} - {*matching(self._files, TEMPLATE_FILES)}
        for name in () if self._is_imported else sorted(names & self._source.files.keys()):
            both = (self._source.files, self._files)
            expected, found = (files[name].removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n") for files in both)
            if found.strip() == expected.strip():
                continue
            if name.endswith(".json"):
                published, embedded = (json_in(files, name) for files in both)
                changes = differences(published, embedded, {"chat_template"})
                yield from report(name, "tokenizer", changes)
            else:
                yield Finding(name, "tokenizer", "It differs from the source's.", id=finding_id("tokenizer", found))

    def _tokenizers(self) -> Iterator[Finding]:
        expected = _describe(self._source.tokenizer, not self._is_imported)
        for tokenizer in self._shipped_tokenizers:
            if tokenizer is not self._source.tokenizer:
                found = _describe(tokenizer, not self._is_imported)
                changes = differences({key: expected.get(key) for key in found}, found)
                yield from report(PUBLISHED, "tokenizer", changes)

    def _rebuilt_tokenizer(self) -> Iterator[Finding]:
        """Checks the parts of an older file's resolved tokenizer that only other programs read. If this version of
        transformers wrote the file, each part must be the published one or the one that transformers rebuilds."""
        if not self._checkpoint.has_rebuilt_tokenizer or self._is_imported or not self._has_same_transformers:
            return
        found = json_in(self._resolved, PUBLISHED)
        published = _parts(self._source.tokenizer)
        parts = [part for part in PIPELINE if found.get(part) != published[part]]
        rebuilt = _parts(self._source.stock_tokenizer()) if parts else {}
        changes = differences({part: rebuilt[part] for part in parts}, {part: found.get(part) for part in parts})
        yield from report(RESOLVED_TOKENIZER, "tokenizer", changes)

    def _templates(self) -> Iterator[Finding]:
        found = chat_templates(self._files)
        yield from template_findings(self._template_home, found, self._shipped_tokenizers, self._source)


def _describe(tokenizer: Any, with_pipeline: bool) -> dict[str, Any]:
    try:
        tokens = tokenizer.encode(VARIED_TEXT)
        facts = {
            "the ids of a sample text": tokens,
            "that text decoded": tokenizer.decode(tokens, skip_special_tokens=True),
            "BOS": tokenizer.bos_token_id,
            "EOS": tokenizer.eos_token_id,
        }
    except Exception as error:
        raise InputError(f"The tokenizer fails on a sample text: {first_line(error)}") from error
    if (backend := backend_of(tokenizer)) is None:
        return facts | {"vocabulary": tokenizer.get_vocab()}
    parts = json.loads(backend.to_str())
    facts |= {"vocabulary": backend.get_vocab(), "merges": parts["model"].get("merges")}
    facts["special tokens"] = sorted(token["content"] for token in parts["added_tokens"] if token["special"])
    facts["normalizer"] = parts["normalizer"]
    if with_pipeline:
        facts |= {key: parts[key] for key in ("added_tokens", "pre_tokenizer", "model", "decoder")}
    return facts


def _parts(tokenizer: Any) -> dict[str, Any]:
    return json.loads(tokenizer.backend_tokenizer.to_str())


def folder_findings(folder: Assets, source: Assets) -> list[Finding]:
    """Compares the small files of another program's model whose weights can't be imported."""
    changes = differences(source.resolved_config, folder.resolved_config, (INERT | JUDGED_IDLE) - {"model_type"})
    described = (_describe(assets.tokenizer, with_pipeline=False) for assets in (source, folder))
    return [
        *report(CONFIG, "config", {key: pair for key, pair in changes.items() if None not in pair}),
        *report(PUBLISHED, "tokenizer", differences(*described)),
        *template_findings("chat_template.jinja", chat_templates(folder.files), [folder.tokenizer], source),
    ]
