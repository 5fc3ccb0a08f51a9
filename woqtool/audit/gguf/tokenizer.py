"""The `tokenizer` stage of a GGUF: what each token prints, which tokens end an answer, and which ids a text gets.

A difference from the source is a finding if a GGUF could have avoided it, and a notice if none can. To tell the two
apart, the same question is put to the vocabulary that woq itself would write for that source.
"""

import json
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

from woqtool.audit.differences import finding_id, report
from woqtool.audit.finding import Audit, Finding
from woqtool.audit.gguf import probes
from woqtool.base.errors import InputError, MachineError, Unsupported
from woqtool.base.progress import progress
from woqtool.base.text import counted, json_in, some_of
from woqtool.engines.llama_cpp.behaviour import Behaviour, asked, asked_of_keys, worked_out
from woqtool.sources.assets import Assets
from woqtool.storage.gguf import token_rules as rules
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.token_keys import SourceVocabulary
from woqtool.storage.gguf.token_limits import Limit, other_limits, splitting_limits
from woqtool.storage.gguf.tokenizer import GEMMA4, SENTENCEPIECE, SPLITTERS, tokenizer_kind
from woqtool.storage.gguf.vocabulary import ADDED, BYTE_TOKENS, HIDDEN, NAME, PREFIX, Vocabulary, bytes_of_piece
from woqtool.tokenization.interface import added_prefix

STAGE = "tokenizer"
TOKENS, TYPES, PRE = (PREFIX + name for name in ("tokens", "token_type", "pre"))
TEXTS_AT_ONCE = 200
SHOWN_IDS = 4


def audit_vocabulary(
    file: GgufFile, vocabulary: Vocabulary, source: SourceVocabulary, assets: Assets, on_llama_cpp: bool
) -> Audit:
    """Checks a GGUF's vocabulary. If llama.cpp isn't used, or won't load it, woq simulates what llama.cpp would do."""
    if not assets.has_tokenizer or not source.described:
        raise Unsupported("a source without a tokenizer that the tokenizers library runs")
    try:
        source.require_rows()
    except InputError as error:
        return Audit([Finding(TOKENS, STAGE, str(error))])
    gap = None
    try:
        tokenizer_kind(source.described)
    except Unsupported as feature:  # What tokens print and where answers end can be judged all the same.
        kinds = {"llama": SENTENCEPIECE, "gpt2": "gpt-2" if source.merges else None}
        gap, source = str(feature), replace(source, assumed_kind=kinds.get(vocabulary.model))
    with ExitStack() as processes:
        real = None
        with suppress(InputError):  # The runtime stage reports a file that llama.cpp can't load.
            real = processes.enter_context(asked(file)) if on_llama_cpp else None
        audit = _Checks(vocabulary, real, source, assets, processes)
        rest = [audit.check_printing] if gap else [audit.check_splitter, audit.check_printing, audit.check_ids]
        for check in (audit.check_spelling, audit.check_bos_and_eos, audit.check_stops, *rest):
            try:
                check()
            except Unsupported as feature:  # woq doesn't know the way in which the source splits text.
                gap = str(feature)
            except MachineError:
                if not audit.findings:  # llama.cpp aborts on a text that a faulty vocabulary has no token for.
                    raise
    return Audit(list(audit.findings.values()), gap, notices=audit.notices)


class _Checks:
    """The checks of a GGUF's vocabulary. They add to `notices`, and to `findings`, which has one at most for a key."""

    def __init__(
        self, file: Vocabulary, real: Behaviour | None, source: SourceVocabulary, assets: Assets, processes: ExitStack
    ) -> None:
        """`real` is llama.cpp's observed behaviour, if it ran. `processes` closes any llama.cpp that a check starts."""
        self._file, self._real, self._source, self._assets, self._processes = file, real, source, assets, processes
        self._behaviour = real or worked_out(file)
        self.findings: dict[str, Finding] = {}
        self.notices: list[str] = []

    @cached_property
    def _best(self) -> Behaviour:
        """What llama.cpp would do with the vocabulary that woq writes for the source."""
        if (written := self._source.written).behaves_as(self._file):
            return self._behaviour
        return self._processes.enter_context(asked_of_keys(self._source.keys)) if self._real else worked_out(written)

    def check_spelling(self) -> None:
        """Compares the text of each token of the source. Unused rows are skipped, since converters name them freely."""
        source, changes = self._source, {}
        for number, text in sorted(source.texts.items()):
            found = self._file.tokens[number] if number < len(self._file.tokens) else None
            is_alike = found == text or (number in source.added and found == text.replace("▁", " "))
            # llama.cpp's converter leaves out this token of Gemma 3's, which no text holds.
            if not is_alike and number < source.size and (found, text) != (None, "<image_soft_token>"):
                changes[f"token {number}"] = text, found
        if changes:
            self.findings[TOKENS] = report(TOKENS, STAGE, changes)[0]

    def check_bos_and_eos(self) -> None:
        file, tokenizer = self._file, self._source.tokenizer
        expected, found = added_prefix(tokenizer)[:1], [file.ids.get("bos")] if file.adds_bos else []
        # DeepSeek's distilled models ask for BOS in tokenizer_config.json alone, which transformers overrules.
        wants_bos = json_in(self._assets.files, "tokenizer_config.json").get("add_bos_token") is True
        if expected or not (wants_bos or file.splitter == GEMMA4) or found != [tokenizer.bos_token_id]:
            self._compare(PREFIX + "add_bos_token", "what starts a text", expected, found)
        ends = tokenizer.encode("a")[-1] == tokenizer.eos_token_id
        self._compare(PREFIX + "add_eos_token", "whether EOS ends a text", ends, file.adds_eos)
        chats = [tokenizer.encode(text, False) for text in probes.plain_chats(tokenizer)]
        if expected and found == expected and any(ids[:1] != expected for ids in chats):
            bos = self._quoted(expected[0])
            self.notices.append(f"llama-server starts a chat with the token {bos}, and the source's template doesn't.")

    def check_stops(self) -> None:
        """Compares the tokens that end an answer, and finds any key NAME_token_id that names an ordinary word."""
        file, source, stops = self._file, self._source, self._behaviour.stops
        named = {file.ids[name]: name for name in reversed(rules.STOP_KEYS) if name in file.ids}
        by_text = []
        for number in sorted(stops.difference(source.stops)):
            if number in named and file.tokens[number] not in rules.STOPS and number not in self._best.stops:
                message = f"llama.cpp ends an answer at {self._quoted(number)}, and the source goes on."
                self._add_finding(f"{PREFIX}{named[number]}_token_id", message, number)
            else:
                by_text.append(self._quoted(number))
        if by_text:
            self.notices.append(
                f"llama.cpp also ends an answer at {some_of(by_text)}, whatever a GGUF says. The source doesn't."
            )
        if lost := [number for number in source.stops if number not in stops and number in self._best.stops]:
            name = next((name for name in rules.STOP_KEYS if source.written.ids.get(name) in lost), "eos")
            texts = some_of([self._quoted(number) for number in lost])
            message = f"llama.cpp goes on after {texts}, and the source stops."
            self._add_finding(f"{PREFIX}{name}_token_id", message, lost)
        config = self._assets.text_config.to_dict()
        for name, number in file.stated_ids.items():
            fitting = (*source.stops, source.written.ids.get(name), config.get(f"{name[:3]}_token_id"))
            if self._is_word(number) and number not in fitting:
                message = f"It names the ordinary token {self._quoted(number)}."
                self._add_finding(f"{PREFIX}{name}_token_id", message, number)

    def check_splitter(self) -> None:
        file, source, written = self._file, self._source, self._source.written
        steps = {name: steps for (steps, _), name in SPLITTERS.items()} | {GEMMA4: SENTENCEPIECE}
        if steps.get(source.kind, source.kind) != steps.get(file.splitter, file.splitter):
            message = f"llama.cpp will split text as for {file.splitter}, and the source does as for {source.kind}."
            self._add_finding(PRE, message, file.splitter)
        elif file.model != written.model == GEMMA4:
            message = f"It is {file.model}, and Ollama loads a Gemma 4 only with gemma4."
            self._add_finding(PREFIX + "model", message, file.model)
        elif file.model != "llama":
            self._compare(PREFIX + "merges", "merges", source.merges, file.merges)
        if file.has_phi3_name and (lacking := [text for text in rules.PHI3_NEEDS if text not in file.id_of]):
            message = f"By this name llama.cpp takes it for a Phi-3, and won't load it without {some_of(lacking)}."
            self.findings[NAME] = Finding(NAME, STAGE, message)

    def check_printing(self) -> None:
        """Compares the bytes that each token prints, and whether llama.cpp treats the token as an added token."""
        file, source, printed = self._file, self._source, self._behaviour.printed
        wrong: dict[str, dict[int, str]] = defaultdict(dict)
        overruled = []
        for number, text in sorted(source.texts.items()):
            if number >= min(source.size, len(printed)):
                continue
            found, (expected, *others) = printed[number], self._acceptable_outputs(number)
            is_added = number in source.added
            if found != expected and found not in others:
                is_unavoidable = found == self._best.printed[number] and (not is_added or b"" in (found, expected))
                fault = _misprint(self._quoted(number), found, expected)
                if is_unavoidable:
                    overruled.append(fault)
                elif TOKENS not in self.findings or file.tokens[number] == text:
                    wrong[TOKENS if found and expected else TYPES][number] = fault
            elif not is_added and file.types[number] in ADDED and source.written.applied_types[number] not in ADDED:
                wrong[TYPES][number] = f"splits every text at {self._quoted(number)}, which is an ordinary token"
            elif is_added and source.assumed_kind and file.applied_types[number] not in ADDED:  # `check_ids` won't run.
                wrong[TYPES][number] = f"doesn't look for the added token {self._quoted(number)} in a text"
        for key, faults in wrong.items():
            content = {number: [file.tokens[number], file.types[number]] for number in faults}
            self._add_finding(key, f"llama.cpp {_first_and_count(list(faults.values()))}", content)
        if overruled:
            self.notices.append(f"Whatever a GGUF says, llama.cpp {_first_and_count(overruled)}")

    def check_ids(self) -> None:
        if self.findings.keys() & {PRE, PREFIX + "merges"}:  # Such a fault changes the ids of most texts.
            return
        source = self._source
        everyday = probes.everyday_texts(source.tokenizer)
        all_limits = list(splitting_limits(source))
        examples = [limit.example for limit in all_limits]
        texts = [*everyday, *examples, *probes.AWKWARD_TEXTS, *probes.vocabulary_texts(source, self._file)]
        wrong: dict[str, list[str]] = defaultdict(list)
        unavoidable: dict[Limit | None, str] = {}  # an example by its known cause, if it has one
        rebuilt = cache(source.written.rebuilt)
        for text, expected, found, best in self._mismatches(texts):
            limits = [limit for limit in all_limits if limit.applies_to(text)]
            example = self._example(expected, found)
            if found != best:
                wrong[self._key_at_fault(found, best)].append(self._example(best, found))
            elif limits or text not in everyday:
                cause = next((x for x in limits if x.example == text), limits[0] if limits else None)
                unavoidable.setdefault(cause, example)
            elif rebuilt().encode(text, False) == expected:
                message = f"llama.cpp splits a plain text otherwise than the file's keys say: it {example}."
                self.findings.setdefault("tokenizer", Finding("tokenizer", "runtime", message))
            else:
                wrong[self._key_at_fault(found, expected)].append(example)
        for key, faults in wrong.items():
            self._add_finding(key, f"llama.cpp {faults[0]}.", faults)
        for limit, example in unavoidable.items():
            self.notices.append(limit.notice if limit else f"Whatever a GGUF says, llama.cpp {example}.")
        self.notices += other_limits(source)

    @cached_property
    def _marks_in_chats(self) -> tuple[set[int], set[int]]:
        """The tokens in a plain chat, and the tokens that appear only in a chat with tools and reasoning."""
        tokenizer = self._source.tokenizer
        plain, with_tools = (
            {number for text in chats(tokenizer) for number in tokenizer.encode(text, False)}
            for chats in (probes.plain_chats, probes.tool_chats)
        )
        return plain, with_tools - plain

    def _is_word(self, number: int) -> bool:
        """Whether the token is ordinary text. A mark such as `<unk>` isn't, even if its tokenizer doesn't flag it."""
        source = self._source
        if number not in source.texts or source.is_special(number):
            return False
        if number in source.embedded_added:
            is_named = source.texts[number] in source.tokenizer.special_tokens_map.values()
            return not is_named and source.written.applied_types[number] not in HIDDEN
        return not probes.MARK.fullmatch(source.texts[number].lstrip("▁"))

    def _acceptable_outputs(self, number: int) -> list[bytes]:
        """Returns what the source prints for a token, followed by any alternative that would do no harm."""
        source, text = self._source, self._source.texts[number]
        is_sentencepiece = source.kind == SENTENCEPIECE
        if number not in source.added:
            is_byte = is_sentencepiece and text in BYTE_TOKENS
            expected = BYTE_TOKENS[text] if is_byte else bytes_of_piece(text, not is_sentencepiece)
            return [expected, b""] if rules.PLACEHOLDER.fullmatch(text) else [expected]
        spelled, (turn_marks, tool_marks) = source.spelling(number).encode(), self._marks_in_chats
        if text in rules.REPLY_MARKS and number not in source.stops:
            return [spelled]
        if source.is_special(number):  # A tool call's marks may be printed, so that a server can parse the call.
            return [b"", spelled] if number in tool_marks and number not in source.stops else [b""]
        is_turn_mark = number in turn_marks and text.startswith(("<|", "<｜")) and text.endswith(("|>", "｜>"))  # noqa: RUF001
        may_hide = is_turn_mark or number in source.stops or rules.PLACEHOLDER.fullmatch(text)
        return [spelled, b""] if may_hide else [spelled]

    def _mismatches(self, texts: list[str]) -> list[tuple[str, list[int], list[int], list[int]]]:
        """Returns each text that the file splits differently from the source, with the ids that the text gets from the
        source, from the file and from woq's own vocabulary."""
        rows = []
        with progress("Comparing the tokenizers", len(texts)) as advance:
            for start in range(0, len(texts), TEXTS_AT_ONCE):
                batch = texts[start : start + TEXTS_AT_ONCE]
                expected = [self._source.tokenizer.encode(text, False) for text in batch]
                rows += [x for x in zip(batch, expected, self._behaviour.split(batch), strict=True) if x[1] != x[2]]
                advance(len(batch))
        best = self._best.split([text for text, _, _ in rows]) if rows else []
        return [(*row, ids) for row, ids in zip(rows, best, strict=True)]

    def _key_at_fault(self, found: list[int], right: list[int]) -> str:
        """Returns the GGUF key that explains why a text got the ids `found` instead of `right`."""
        file, written = self._file, self._source.written
        if file.has_phi3_name != written.has_phi3_name or file.strips_before != written.strips_before:
            return NAME
        if file.adds_space != written.adds_space:
            return PREFIX + "add_space_prefix"
        if file.starts_with_space != written.starts_with_space:
            return PREFIX + "metaspace.prepend_scheme"
        involved = [x for x in {*found, *right} if x < len(file.tokens) and x < len(written.tokens)]
        if len(involved) < len({*found, *right}) or any(file.tokens[x] != written.tokens[x] for x in involved):
            return TOKENS
        if any((file.applied_types[x] in ADDED) != (written.applied_types[x] in ADDED) for x in involved):
            return TYPES
        return PREFIX + "scores" if file.model == "llama" else PRE

    def _example(self, expected: list[int], found: list[int]) -> str:
        """Describes the first place at which two lists of ids differ."""
        alike = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(expected, found, strict=False)))
        shown = slice(max(alike - 1, 0), alike + SHOWN_IDS)
        file_has, source_has = (" ".join(map(self._quoted, ids[shown])) or "nothing" for ids in (found, expected))
        text = _quoted_bytes(self._source.tokenizer.decode(expected[shown]).encode())
        return f"splits {text} into {file_has}, where the source has {source_has}"

    def _quoted(self, number: int) -> str:
        text = self._source.texts.get(number) or "".join(self._file.tokens[number : number + 1])
        return json.dumps(text[:40], ensure_ascii=False)

    def _add_finding(self, key: str, message: str, content: object) -> None:
        """Records a finding whose id hashes `content`. Two faults of a key make one finding, whose id covers both."""
        if (earlier := self.findings.get(key)) is None:
            self.findings[key] = Finding(key, STAGE, message, id=finding_id(STAGE, content))
        elif earlier.id:
            self.findings[key] = Finding(key, STAGE, earlier.message, id=finding_id(STAGE, [earlier.id, content]))

    def _compare(self, key: str, what: str, expected: Any, found: Any) -> None:
        if found != expected:
            self.findings[key] = report(key, STAGE, {what: (expected, found)})[0]


def _misprint(token: str, found: bytes, expected: bytes) -> str:
    if not found:
        return f"leaves the token {token} out of its answers, and the source prints it"
    if not expected:
        return f"prints the special token {token} in its answers, and the source leaves it out"
    return f"prints the token {token} as {_quoted_bytes(found)}, and the source prints {_quoted_bytes(expected)}"


def _quoted_bytes(piece: bytes) -> str:
    return json.dumps(piece.decode(errors="backslashreplace")[:60], ensure_ascii=False)


def _first_and_count(faults: list[str]) -> str:
    return f"{faults[0]}." + (f" It also differs in {counted(len(faults) - 1, 'more token')}." if faults[1:] else "")
