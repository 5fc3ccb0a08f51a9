"""The stages of a deployment's audit. The server answers some chats, and the file's decoded weights read those
answers, which separates the runtime's error from the file's loss."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from woqtool.audit.deployment import decoding
from woqtool.audit.deployment.logits import Compared, LogitCheck
from woqtool.audit.deployment.probes import DEEP, SHORT, TOOLS, probes
from woqtool.audit.deployment.prompts import Exchange, exchange_of, prompt_findings
from woqtool.audit.deployment.readings import Reading, Written, read
from woqtool.audit.deployment.served_file import ServedFile
from woqtool.audit.finding import Diagnosis, Finding
from woqtool.audit.rounding import RoundedAttention, rounded_inputs
from woqtool.base.errors import InputError, MachineError
from woqtool.base.text import counted, human_bytes, some_of
from woqtool.engines.remote.chat import TOO_LONG, ChatServer
from woqtool.engines.remote.description import tensor_types
from woqtool.engines.remote.transcript import Transcriber
from woqtool.engines.torch.engine import TorchEngine
from woqtool.engines.torch.modules import ExpertStack
from woqtool.evaluation.on_policy import DATE, likeliest
from woqtool.evaluation.turns import CONTEXT
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.source import SourceModel

LEAST_COMPARED = 100  # With fewer tokens than this, the absence of a finding says too little.
LEAST_CONTEXT = 32


@dataclass
class DeploymentAuditor:
    server: ChatServer
    file: ServedFile
    source: SourceModel | None
    options: RuntimeOptions
    _findings: list[Finding] = field(default_factory=list)
    _unseen: list[str] = field(default_factory=list)  # what this audit could not check
    _unparsed: list[str] = field(default_factory=list)  # the server's errors for answers that it failed to parse
    _unfinished: str | None = None  # the error that ended the server's answers early

    def __post_init__(self) -> None:
        owners = [self.file.tokenizer, *([self.source.assets.tokenizer] if self.source else [])]
        # A server that is given the source's template in place of the file's is right too.
        self._templates = [tokenizer for tokenizer in owners if tokenizer.chat_template]
        if not self._templates:
            raise InputError(
                f"woq checks a server by chatting, and {self.file.label} has no chat template. Give --source."
            )
        asked, limit = self.options.context, self.file.max_context
        if asked and not LEAST_CONTEXT <= asked <= (limit or asked):
            raise InputError(f"--context is {asked}, and must be from {LEAST_CONTEXT} to the file's {limit} tokens.")
        self._context = asked or min(CONTEXT, limit or CONTEXT)

    def audit(self) -> Diagnosis:
        exchanges = self._exchanges(self.server.top_count)
        self._findings += self._stated_file_findings()
        self._findings += prompt_findings(exchanges, self.file.tokenizer, self.server.description.slot_context)
        readable = [exchange for exchange in exchanges if exchange.tokens is not None]
        with np.errstate(all="ignore"):
            written, figures = self._check_answers(readable)
        compared = sum(len(answer.positions) for answer in written)
        longest = max((len(answer.prompt) + len(answer.transcript.tokens) for answer in written), default=0)
        self._note_limits(exchanges, longest)
        deployment = figures | {"answers": len(exchanges), "compared": compared}
        deployment |= {"written": sum(exchange.answer.new_tokens or 0 for exchange in exchanges), "longest": longest}
        deployment |= {"unseen": self._unseen, "unfinished": self._unfinished}
        gap = self._unfinished or self._gap(exchanges, written)
        runtime = self.server.description.runtime(self.server.client, self.server.fingerprint)
        runtime |= {"on_policy": True, "top_logprobs": self.server.top_count}
        return Diagnosis(self._findings, gap, runtime=runtime, deployment=deployment)

    def _exchanges(self, top_count: int) -> list[Exchange]:
        """Returns the chats that the server has answered, until it fails for good."""
        asked = probes(self._templates[0], self._context, self.server.description.context)
        answers = {}
        try:
            for index, answer in self.server.each_answer("The server's answers", [x.chat for x in asked], top_count):
                answers[index] = answer
        except MachineError as error:
            self._unfinished = f"{error} It had answered {len(answers)} of {len(asked)} chats."
        exchanges = []
        for probe, answer in ((asked[index], answers[index]) for index in sorted(answers)):
            if answer.refusal and probe.kind == DEEP and TOO_LONG.search(answer.refusal):
                self._note("The server refuses the longer prompts, which its context doesn't hold.")
            elif answer.refusal and probe.kind == TOOLS:
                self._note(f"The server refuses tools ({answer.refusal}).")
            elif answer.refusal:
                raise InputError(
                    f"{self.server.label} refuses a chat ({answer.refusal}). Check its context and template."
                )
            elif answer.unparsed and probe.kind == TOOLS:
                self._note("The server failed to parse a tool call that was cut short.")
            elif answer.unparsed:
                self._unparsed.append(answer.unparsed)
            else:
                shown = None if self._unfinished else self.server.prompt_of(probe.chat)
                exchanges.append(exchange_of(probe, answer, shown, self.file.tokenizer, self._templates))
        return exchanges

    def _gap(self, exchanges: Sequence[Exchange], written: Sequence[Written]) -> str | None:
        """Returns why the audit is incomplete, if it is. A fault may spoil just the answers that can't be read."""
        if self._unparsed:
            return f"The server failed to parse {len(self._unparsed)} of its own answers ({self._unparsed[0]})."
        if (compared := sum(len(answer.positions) for answer in written)) < LEAST_COMPARED:
            return f"Only {counted(compared, 'token')} of the server's could be compared with the file's weights."
        asked = Counter(_group(exchange) for exchange in exchanges if exchange.probe.kind != TOOLS)
        read = Counter(_group(answer.exchange) for answer in written if answer.positions)
        if unread := [group for group, count in asked.items() if 2 * read[group] < count]:
            return f"Too few of the server's answers could be read, among the {some_of(unread)}."
        return None

    def _stated_file_findings(self) -> list[Finding]:
        """Compares what the server says that it has loaded. That tells apart files too alike for their logits to."""
        stated, own = self.server.description.weight_bytes, self.file.weight_bytes
        types = tensor_types(self.server.client, self.server.description)
        other = next((name for name, kind in self.file.tensor_types.items() if types.get(name, kind) != kind), None)
        if stated and own and stated not in own:
            sizes = f"{human_bytes(stated)} ({stated:,} bytes), and the file's {own[-1]:,}"
            message = f"The server's tensors take {sizes}."
        elif other:
            message = f"The server's {other} is {types[other]}, and the file's {self.file.tensor_types[other]}."
        else:
            return []
        return [Finding("model file", "runtime", f"{message} It holds another file.", "another_file")]

    def _check_answers(self, exchanges: Sequence[Exchange]) -> tuple[list[Written], dict[str, Any]]:
        """Checks the logits, and then the decoding. Returns the answers that were compared, and the figures."""
        threads = self.options.resolve().threads
        engine, kinds = self.file.load(threads)
        stops, answers = engine.stop_tokens, self._transcribe(exchanges, engine)
        has_experts = any(isinstance(module, ExpertStack) for module in engine.model.modules())
        exact = read("The file's weights read them", engine, answers, stops)
        with rounded_inputs(engine.model, kinds), RoundedAttention():
            rounded = read("They read them with 8-bit activations", engine, answers, stops)
        del engine  # The float model takes its place in memory.
        of_float = self._float_readings(answers, threads)
        check = LogitCheck(
            [
                Compared(
                    answer,
                    answer.listed()[1],
                    exact[i].table,
                    rounded[i].table,
                    of_float[i].table if i in of_float else None,
                )
                for i, answer in enumerate(answers)
            ],
            has_experts,
        )
        found = check.findings()
        if all(finding.pattern != "another_file" for finding in self._findings):
            self._findings += found
        if not found:
            self._check_decoding(answers, exact, stops)
        return answers, check.figures()

    def _transcribe(self, exchanges: Sequence[Exchange], reader: TorchEngine) -> list[Written]:
        transcriber = Transcriber(self.file.tokenizer, self.file.spellings)
        answers, strangers = [], []
        for exchange in exchanges:
            prompt, text = exchange.tokens or [], exchange.shown or exchange.expected_text
            transcript = likeliest(transcriber.transcripts(exchange.answer, text), prompt, reader)
            strangers += [transcript.stranger] if transcript.stranger else []
            room = min(self.file.max_context or self._context, self._context) - len(prompt)
            if room > 0:
                fitting = transcript if len(transcript.tokens) <= room else transcript.cut(room)
                answers.append(Written(exchange, prompt, fitting))
        if strangers:
            spelling = self.server.client.quoted(strangers[0].spelling.decode(errors="replace"))
            number = "" if strangers[0].id is None else f" as number {strangers[0].id}"
            message = f"The server lists the token {spelling[:40]!r}{number}, and the file's vocabulary doesn't."
            self._findings.append(Finding("vocabulary", "tokenizer", message, "another_tokenizer"))
        return answers

    def _float_readings(self, answers: Sequence[Written], threads: int) -> dict[int, Reading]:
        """Returns the float model's readings of some short answers by their index, to show the file's own loss."""
        if self.source is None:
            self._note("Without the float model (--source), the file's own loss is unknown.")
            return {}
        kinds = [(answer.exchange.probe.kind, answer.exchange.probe.chat.is_alone) for answer in answers]
        short = [index for index, kind in enumerate(kinds) if kind == (SHORT, True)]
        engine = TorchEngine.of_float(self.source, threads, batches_only=True)
        if engine.vocabulary < len(self.file.spellings.of_token):
            raise InputError(f"{self.source.label} has fewer tokens than {self.file.label}. Give the right --source.")
        return dict(
            zip(short, read("The float model reads them", engine, [answers[x] for x in short], ()), strict=True)
        )

    def _check_decoding(self, answers: Sequence[Written], exact: Sequence[Reading], stops: Collection[int]) -> None:
        penalized, avoided = decoding.passed_over(answers, stops)
        self._findings += decoding.sampling_findings(avoided, self.file.tokenizer)
        self._findings += decoding.stop_findings(answers, exact, stops)
        if len(penalized) >= decoding.LEAST_CASES:
            self._note("The server applies a repetition penalty, whose size is not checked.")

    def _note_limits(self, exchanges: Sequence[Exchange], longest: int) -> None:
        if unread := sum(exchange.tokens is None for exchange in exchanges):
            self._note(f"The logits of {counted(unread, 'answer')} are not checked, since their prompts are unknown.")
        if any(exchange.answer.prompt_tokens is None and exchange.shown is None for exchange in exchanges):
            self._note("The server doesn't count a prompt's tokens, so a wrong prompt shows only in its logits.")
        elif any(exchange.shown is None for exchange in exchanges):
            self._note("The server doesn't show its prompts, so they are checked by their length and their logits.")
            if DATE in str(self._templates[0].chat_template):
                self._note("The template writes the date, and the server's is taken to be this machine's.")
        if not any(exchange.probe.kind == TOOLS for exchange in exchanges):
            self._note("No chat had tools.")
        self._note(f"Nothing past token {longest:,} is checked. --context sets how far the prompts go.")
        self._note(f"Only the top {self.server.top_count} logits are checked, in greedy answers.")

    def _note(self, limit: str) -> None:
        if limit not in self._unseen:
            self._unseen.append(limit)


def _group(exchange: Exchange) -> str:
    if exchange.probe.kind == DEEP:
        return f"chats of up to {2 ** exchange.expected_count.bit_length():,} tokens"
    return (
        "chats with tools"
        if exchange.probe.kind == TOOLS
        else f"short chats sent {'alone' if exchange.probe.chat.is_alone else 'at once'}"
    )
