"""A recipe, validated as a whole and expanded into variants and the rules that apply to each."""

import functools
import itertools
import math
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from woqtool.base.errors import InputError, WoqError, nearest
from woqtool.base.option import flag_of, take
from woqtool.base.progress import notice
from woqtool.calibration.text import calibration_file, is_file_name
from woqtool.engines.remote.client import is_url
from woqtool.evaluation import chat_health
from woqtool.evaluation.builtin import KL_TASKS
from woqtool.evaluation.scores import Metric
from woqtool.evaluation.settings import EvalSettings, assign_data
from woqtool.gate import schema
from woqtool.gate.deployment import LAUNCH_KEYS, Served, require_deployment_keys
from woqtool.gate.launch import START_SECONDS, Command, LaunchedServer
from woqtool.gate.report import context_of
from woqtool.gate.yaml_file import Key, YamlFile
from woqtool.locations.locate import GGUF_ON_HUB, locate
from woqtool.locations.model_files import ModelFiles
from woqtool.pipeline.presets import PRESETS
from woqtool.pipeline.settings import FLOAT_FILES, LABELS, SELF, QuantizeSettings, displaced_by
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint.format import IMPORTED
from woqtool.storage.inventory import GGUF
from woqtool.targets.file import FileTarget
from woqtool.targets.interface import ENGINES
from woqtool.targets.opening import open_quantized
from woqtool.targets.quantized import Quantized

MAX_VARIANTS = 256
MAX_GATES = 256
FILE_BYTES = "file_bytes"  # the only metric that belongs to no task
DEFAULT_MARGIN = 0.02
FINDING_ID = re.compile(r"(config|tokenizer|template)-[0-9a-f]{10}")
RULE_KINDS = ("max", "min", "max_drop", "max_ratio", "no_worse_than")
RUNTIME_DEFAULTS = {option: getattr(RuntimeOptions(), option) for option in schema.RUNTIME_OPTIONS} | {"isa": "auto"}


def task_of(metric: str) -> str:
    """Returns the TASK of a metric's name, TASK.METRIC."""
    return metric.rpartition(".")[0]


def is_share(metric: str) -> bool:
    """Whether a metric is a proportion, from 0 to 1. lm-eval may append a filter's name after a comma."""
    shares = ("acc", "acc_norm", "exact_match", "top1", "recall", *chat_health.METRICS)
    return metric.rpartition(".")[2].partition(",")[0] in shares


@dataclass(frozen=True)
class Variant:
    name: str
    quantize: QuantizeSettings | None  # how to make its file. Exactly one of `quantize` and `given` is set
    given: Quantized | None  # an existing file or server, which is evaluated as it is
    options: RuntimeOptions
    settings: dict[str, Any]  # the values that a gate's `where` matches, defaults included
    ship: Path | None = None  # a folder for its GGUF alone, once it has passed
    is_reference: bool = False  # whether it is only scored for comparison, and decides nothing
    serves: Served | None = None  # for a server, the file that it is said to run

    @property
    def weights(self) -> QuantizeSettings | Quantized:
        """The given target, or the settings that make the file. It is equal for variants that share a file."""
        return self.quantize or cast(Quantized, self.given)


@dataclass(frozen=True)
class Shipment:
    """A folder that gets some variants' GGUFs, once the run has passed."""

    folder: Path
    variants: tuple[Variant, ...]
    is_ladder: bool = False  # whether each file's name ends with its type
    name: str | None = None
    licence: str | None = None


@dataclass(frozen=True)
class Rule:
    """One condition on one metric of one variant."""

    variant: str
    metric: str
    kind: str
    amount: float  # the threshold, or no_worse_than's margin
    peer: str | None
    key: Key

    @property
    def task(self) -> str:
        return task_of(self.metric)

    @property
    def is_paired(self) -> bool:
        return self.kind not in ("max", "min")

    def limits_loss(self, metrics: Mapping[str, Metric]) -> bool:
        """Whether this rule can fail a loss of accuracy. A rule on the file's size can't, nor can a `min` on a KL."""
        return self.metric in metrics and self.kind != ("max" if metrics[self.metric].higher_is_better else "min")


class Recipe:
    def __init__(self, path: Path, allow_code: bool = False) -> None:
        self.path = path
        self.rerun = shlex.join(["woq", "run", str(path), *(["--allow-code"] if allow_code else [])])
        self.lock_path = path.with_suffix(".lock")
        self.document = YamlFile(path)
        parsed: Any = schema.validate(self.document, schema.RecipeSyntax)
        self.warns_if_undecided = parsed.undecided == "warn"
        self.accepted: list[str] = parsed.accept or []
        for index, name in enumerate(self.accepted):
            if not FINDING_ID.fullmatch(name):
                raise self.document.error(("accept", index), "this is no finding's id. Copy that from a run's report.")
        self.allow_skip = bool(parsed.allow_skip)
        self.revision: str | None = parsed.quantize and parsed.quantize.revision
        self.context: int | dict[str, int] | None = parsed.eval.context
        self._allow_code = allow_code
        if parsed.model and parsed.eval.source and parsed.model != parsed.eval.source:
            raise self.document.error(("eval", "source"), "the source is the recipe's `model`. Keep one of them.")
        self.model_as_written: str | None = parsed.model or parsed.eval.source
        self.model = self._model_name(self.model_as_written)
        self.adapter_as_written: str | None = parsed.quantize and parsed.quantize.adapter
        self.adapter = self._model_name(self.adapter_as_written)
        self.baseline = self._model_name(parsed.eval.baseline)
        self.eval = self._eval_settings(parsed.eval, allow_code)
        if isinstance(self.context, dict) and (others := {*map(str, self.context)} - {*self.eval.tasks}):
            raise self.document.error(("eval", "context"), f"{min(others)} is not among the tasks. Fix or drop it.")
        shared = {key: value for key, value in parsed.eval.given().items() if key in schema.RUNTIME_OPTIONS}
        self.options = RuntimeOptions(**shared, context=self.context_of(None))
        given = parsed.quantize.given() if parsed.quantize else {}
        self.quantize_options = RuntimeOptions(isa=given.get("isa"), threads=given.get("threads"))
        shared |= {key: value for key, value in given.items() if key in schema.QUANTIZE_OPTIONS}
        self.checkpoint_names = [variant.checkpoint for variant in parsed.variants or () if variant.checkpoint]
        self._checkpoint = functools.cache(
            lambda name, served: open_quantized(name, self.locate_model, served, beside=self.checkpoint_names)
        )
        labels = {"model_name": parsed.ship.name, "license": parsed.ship.license} if parsed.ship else {}
        self.variants = self._expand(parsed, {key: value for key, value in labels.items() if value} | shared)
        self.judged = [variant for variant in self.variants if not variant.is_reference]
        if not self.judged:
            raise self.document.error(
                ("variants",), "every variant is a reference, so none can fail. Add one that isn't."
            )
        self.shipments = self._shipments(parsed.ship)
        gates = parsed.gates or []
        if len(gates) > MAX_GATES:
            raise self.document.error(("gates",), f"the limit is {MAX_GATES} gates.")
        self.rules = [rule for index, gate in enumerate(gates) for rule in self._rules(gate, ("gates", index))]

    @property
    def baseline_name(self) -> str:
        if self.baseline is None:
            return "the float model"
        return "the baseline's server" if is_url(self.baseline) else Path(self.baseline).name

    def context_of(self, task: str | None) -> int | None:
        return context_of(self.context, task)

    def locate_model(self) -> ModelFiles:
        if self.model is None:
            raise self.document.error(("model",), "this key is required for a server, which is sent its tokens.")
        return locate(self.model, self.revision, self.adapter)

    def command(self, settings: Mapping[str, Any], source: str | None = None) -> str:
        """Returns a variant's `woq quantize` command, for the recipe's folder. `source` replaces a missing `model`."""
        preset = {"for": settings["for"]} if settings["for"] in PRESETS else {}
        defaults = QuantizeSettings.of(preset).options() | {"for": None}
        chosen = {option: settings[option] for option in defaults if settings[option] not in (None, IMPORTED)}
        with suppress(InputError):  # the settings in a checkpoint may come from another version of woq
            chosen = {key: value for key, value in chosen.items() if key not in QuantizeSettings.of(chosen).unused()}
            if QuantizeSettings.of(chosen).is_sized:
                defaults["head_bits"] = "auto"
            elif chosen.get("gguf_type") in FLOAT_FILES:
                defaults["head_bits"] = "none"
        words = ["woq", "quantize", str(self.model_as_written or source)]
        for option, value in (chosen | {"revision": self.revision, "adapter": self.adapter_as_written}).items():
            if value not in (defaults.get(option), None):
                for item in value if isinstance(value, list) else [value]:
                    words += [flag_of(option), str(item)]
        return shlex.join(words)

    def calibration_files(self) -> list[Path]:
        return [Path(v.quantize.calibration) for v in self.variants if v.quantize and v.quantize.has_text_file]

    def require_metrics(self, available: Mapping[str, list[str] | None]) -> None:
        """Raises if a gate names an unknown metric. `available` maps a task to None if only a run shows its metrics."""
        known = [f"{task}.{metric}" for task, metrics in available.items() for metric in metrics or ()] + [FILE_BYTES]
        for rule in self.rules:
            if rule.metric not in known and available.get(rule.task, ()) is not None:
                raise self.document.error(
                    (*rule.key, "metric"),
                    f"{rule.metric} won't be computed. The nearest metric is {nearest(rule.metric, known, 1)}.",
                )

    def _path(self, text: str) -> Path:
        return self.path.parent / os.path.expanduser(text)  # noqa: PTH111 (Path's raises for an unknown user)

    def _model_name(self, text: str | None) -> str | None:
        """Resolves a path against the recipe's folder, never the working folder. Returns a URL or Hub id unchanged."""
        if text is None or is_url(text) or (GGUF_ON_HUB.fullmatch(text) and not self._path(text).exists()):
            return text
        is_path = self._path(text).exists() or Path(text).exists() or text.startswith((".", "~")) or text.count("/") > 1
        return str(self._path(text).absolute()) if is_path or text.lower().endswith((".safetensors", ".gguf")) else text

    def _calibration(self, text: str) -> str:
        is_file = text != SELF and (is_file_name(text) or self._path(text).exists())
        return str(calibration_file(str(self._path(text).absolute()))) if is_file else text

    def _eval_settings(self, section: Any, allow_code: bool) -> EvalSettings:
        tasks = tuple(dict.fromkeys(task.strip() for task in section.tasks))
        if section.include_path and not allow_code:
            raise self.document.error(
                ("eval", "include_path"), "task files can run code. Pass --allow-code to permit that."
            )
        data = section.data or []
        data = [f"{task}={file}" for task, file in data.items()] if isinstance(data, dict) else data
        try:
            return EvalSettings(
                tasks,
                assign_data([data] if isinstance(data, str) else data, tasks, self.path.parent),
                include_path=section.include_path and self._path(section.include_path),
                allow_code=allow_code,
                **take(section.given(), EvalSettings),
            )
        except InputError as error:
            raise self.document.error(("eval", "data") if "--data" in str(error) else ("eval",), str(error)) from None

    def _expand(self, parsed: Any, shared: dict[str, Any]) -> list[Variant]:
        axes = parsed.matrix.given() if parsed.matrix else {}
        listed = parsed.variants or []
        count = (math.prod(map(len, axes.values())) if axes else 0) + len(listed)
        if count > MAX_VARIANTS:
            raise self.document.error(
                ("matrix" if axes else "variants",),
                f"this makes {count:,} variants; the limit is {MAX_VARIANTS}. Split the recipe.",
            )
        cells = itertools.product(*axes.values()) if axes or not listed else ()
        entries: list[tuple[Key, dict[str, Any]]] = [(("matrix",), dict(zip(axes, x, strict=True))) for x in cells]
        entries += [(("variants", index), variant.given()) for index, variant in enumerate(listed)]
        entries = [(key, own) for key, own in entries if not self._is_lost_reference(own)]
        variants: dict[str, Variant] = {}
        for key, own in entries:
            variant = self._variant(key, own, shared)
            if variants.setdefault(variant.name, variant) is not variant:
                raise self.document.error(key, f"two variants are named {variant.name!r}. Drop or rename one.")
        _warn_of_unused([variant.quantize for variant in variants.values() if variant.quantize])
        return [
            self._with_file(variant, (*key, "serves"), own["serves"], variants) if "serves" in own else variant
            for variant, (key, own) in zip(variants.values(), entries, strict=True)
        ]

    def _is_lost_reference(self, own: Mapping[str, Any]) -> bool:
        try:
            if own.get("reference") and "checkpoint" in own:
                self._checkpoint(self._located(own["checkpoint"]), own.get("served_name"))
        except WoqError as error:
            notice(f"The reference {own.get('name', own['checkpoint'])} is left out. {error}")
            return True
        return False

    def _shipments(self, ship: Any) -> list[Shipment]:
        """Returns a shipment for each variant that has `ship`, and one of all GGUFs if the recipe itself has it."""
        shipments = [Shipment(variant.ship, (variant,)) for variant in self.variants if variant.ship]
        if ship:
            ggufs = {x.weights: x for x in reversed(self.judged) if x.options.engine == "llama.cpp"}
            if not ggufs:
                raise self.document.error(
                    ("ship",), "this is for GGUFs on llama.cpp, and no variant is one. Add gguf_type."
                )
            shipments.append(
                Shipment(self._path(ship.folder), (*reversed(ggufs.values()),), True, ship.name, ship.license)
            )
            for name, option in (("name", "model_name"), ("license", "license")):
                stated = {getattr(x.quantize, option) for x in ggufs.values() if x.quantize}
                if getattr(ship, name) and (others := stated - {getattr(ship, name)}):
                    raise self.document.error(("ship", name), f"a file's {option} is {min(others)}. Keep one of them.")
        for one, other in itertools.permutations(shipments, 2):
            if one.folder.resolve().is_relative_to(other.folder.resolve()):
                key = ("ship",) if one.is_ladder or other.is_ladder else ("variants",)
                raise self.document.error(
                    key, f"two of `ship` would share this folder: {other.folder}. Give each its own."
                )
        return shipments

    def _with_file(self, server: Variant, key: Key, name: str, variants: Mapping[str, Variant]) -> Variant:
        """Returns the server's variant with the file that it serves, which `name` gives as a variant or a path."""
        is_file = self._path(name).exists() or name.lower().endswith((".gguf", ".safetensors")) or "/" in name
        if name not in variants and not is_file:
            message = f"this is neither a variant nor a file. The nearest variant is {nearest(name, variants, 1)}."
            raise self.document.error(key, message)
        if name in variants and variants[name].is_reference:
            raise self.document.error(key, "a reference's faults fail nothing, so it can't be served. Name its file.")
        with self.document.errors_at(key):
            weights = variants[name].weights if name in variants else self._checkpoint(self._located(name), None)
            if not isinstance(weights, QuantizeSettings | FileTarget):
                raise InputError("a server is compared with a GGUF or a checkpoint, and this is neither.")
            engines = ENGINES[weights.format] if isinstance(weights, QuantizeSettings) else weights.engines
            if (
                isinstance(server.given, LaunchedServer)
                and server.given.command.uses("modelfile")
                and engines is not ENGINES[GGUF]
            ):
                raise InputError("{modelfile} is for a GGUF, and this is a checkpoint. Add gguf_type.")
        return replace(server, serves=Served(name if name in variants else Path(name).name, weights, name in variants))

    def _variant(self, key: Key, own: dict[str, Any], shared: dict[str, Any]) -> Variant:
        ship = self._path(own.pop("ship")) if "ship" in own else None
        if (is_reference := own.pop("reference", False)) and (ship or "checkpoint" not in own or "serves" in own):
            raise self.document.error((*key, "reference"), "this is for a `checkpoint` without `ship` or `serves`.")
        require_deployment_keys(self.document, key, own, self._allow_code)
        shown = {k: v for k, v in own.items() if k not in LAUNCH_KEYS}  # A command may hold a key.
        name = own.get("name") or ",".join(f"{k}={'+'.join(v) if isinstance(v, list) else v}" for k, v in shown.items())
        name = name or "default"
        chosen = shared | own
        runtime = {option: chosen[option] for option in schema.RUNTIME_OPTIONS if option in chosen}
        quantize = given = None
        if "checkpoint" in own or "launch" in own:
            given = self._open_given(key, own)
            settings = {option: given.settings.get(option) for option in schema.QUANTIZE_OPTIONS}
            engines = given.engines
        else:
            quantize, settings = self._quantize_settings(key, own, shared)
            engines = ENGINES[quantize.format]
        with self.document.errors_at(key):
            options = engines.choose(replace(self.options, **runtime), f"The variant {name}")
        if ship and options.engine != "llama.cpp":
            raise self.document.error(
                (*key, "ship"), "this is for a GGUF on llama.cpp. Add gguf_type, or drop `engine`."
            )
        settings |= RUNTIME_DEFAULTS | runtime | {"name": name, "engine": options.engine}
        return Variant(name, quantize, given, options, settings, ship, is_reference)

    def _open_given(self, key: Key, own: dict[str, Any]) -> Quantized:
        if clash := next((option for option in own if option in schema.QUANTIZE_OPTIONS), None):
            raise self.document.error((*key, clash), "a checkpoint is evaluated as it is. Leave this out.")
        if "launch" in own:
            with self.document.errors_at((*key, "launch")):
                command = Command.parse(own["launch"], self.path.parent)
            seconds = own.get("launch_timeout", START_SECONDS)
            return LaunchedServer(command, seconds, own.get("served_name"), self.locate_model, self.checkpoint_names)
        with self.document.errors_at((*key, "checkpoint")):
            return self._checkpoint(self._located(own["checkpoint"]), own.get("served_name"))

    def _located(self, name: str) -> str | Path | None:
        return self._model_name(name) if "/" in name else self._path(name)

    def _quantize_settings(
        self, key: Key, own: dict[str, Any], shared: dict[str, Any]
    ) -> tuple[QuantizeSettings, dict[str, Any]]:
        """Returns the settings to quantize with, and the same settings as selectors and reports see them."""
        if self.model is None:
            raise self.document.error(("model",), "this key is required, unless every variant has a checkpoint.")
        if "served_name" in own:
            raise self.document.error((*key, "served_name"), "this is for a `checkpoint` that is a server's URL.")
        displaced = displaced_by(own.get("gguf_type"), own.get("target_size"))
        displaced += ("bits",) if "target_bits" in own else ()
        kept = {option: value for option, value in shared.items() if option not in displaced} | own
        unfit = () if kept.get("gguf_type") else {*LABELS} - {*own}
        wanted = {option: kept[option] for option in schema.QUANTIZE_OPTIONS if option in kept and option not in unfit}
        with self.document.errors_at(key if own else ("quantize",)):
            quantize = QuantizeSettings.of(wanted)
            settings = quantize.options() | ({"bits": None} if quantize.target_bits else {})
            settings |= dict.fromkeys(displaced_by(quantize.gguf_type, quantize.target_size))
            return replace(quantize, calibration=self._calibration(quantize.calibration)), settings

    def _select(self, selector: Any, key: Key) -> list[Variant]:
        selected = self.variants
        for option, values in (selector.given() if selector else {}).items():
            present = list(dict.fromkeys(str(variant.settings[option]) for variant in selected))
            selected = [variant for variant in selected if variant.settings[option] in values]
            absent = [value for value in values if all(variant.settings[option] != value for variant in selected)]
            if absent:
                raise self.document.error(
                    (*key, option),
                    f"{absent[0]} selects no variant. The nearest {option} is {nearest(str(absent[0]), present, 1)}.",
                )
        return selected

    def _validate_gate(self, gate: Any, key: Key) -> None:
        given = gate.given()
        if not any(kind in given for kind in RULE_KINDS):
            raise self.document.error(key, f"a gate needs one of {', '.join(RULE_KINDS)}.")
        if "margin" in given and "no_worse_than" not in given:
            raise self.document.error((*key, "margin"), "this applies to no_worse_than only. Leave it out.")
        if gate.metric == FILE_BYTES and (wrong := {"max_drop", "max_ratio"} & given.keys()):
            raise self.document.error((*key, min(wrong)), f"{FILE_BYTES} takes max, min or no_worse_than.")
        is_divergence = gate.metric.startswith(tuple(f"{task}.kl" for task in KL_TASKS))
        if "max_ratio" in given and is_divergence and self.baseline is None:
            raise self.document.error((*key, "max_ratio"), "the float model's KL is 0, so there is no ratio. Use max.")
        if is_share(gate.metric):
            if kind := next((kind for kind in ("max_drop", "min", "max") if given.get(kind, 0) > 1), None):
                raise self.document.error((*key, kind), "this metric runs from 0 to 1. Write 5% as 0.05.")
            if given.get("max_ratio", 1) < 1:
                raise self.document.error(
                    (*key, "max_ratio"), "this is how many times worse it may be. For 90%, write 1.11."
                )

    def _rules(self, gate: Any, key: Key) -> list[Rule]:
        self._validate_gate(gate, key)
        given = gate.given()
        selected = [variant for variant in self._select(gate.where, (*key, "where")) if not variant.is_reference]
        if not selected:
            raise self.document.error((*key, "where"), "this selects only references, which no gate holds. Widen it.")
        thresholds = [kind for kind in RULE_KINDS if kind in given and kind != "no_worse_than"]
        rules = [Rule(v.name, gate.metric, kind, given[kind], None, key) for v in selected for kind in thresholds]
        if "no_worse_than" in given:
            peers = self._select(gate.no_worse_than, (*key, "no_worse_than"))
            subjects = [variant for variant in selected if variant not in peers]
            if not subjects:
                raise self.document.error(
                    (*key, "no_worse_than"), "this selects no variant but those that the gate is for. Narrow it."
                )
            margin = given.get("margin", DEFAULT_MARGIN)
            for variant in subjects:
                for peer in _most_alike(variant, peers, list(gate.no_worse_than.given())):
                    rules.append(Rule(variant.name, gate.metric, "no_worse_than", margin, peer.name, key))
        return rules


def _warn_of_unused(variants: list[QuantizeSettings]) -> None:
    for option in dict.fromkeys(option for settings in variants for option in settings.unused()):
        if all(option in settings.unread() for settings in variants):
            notice(f"No variant's method uses {option}, so it has no effect. Change `method`, or leave it out.")


def _most_alike(variant: Variant, peers: list[Variant], selected_by: list[str]) -> list[Variant]:
    """Returns the peers whose settings are closest to the variant's, for each value that the selector lists. So int3
    asym is compared with int3 sym, and not with int4 sym."""
    listed = [repr([peer.settings[option] for option in selected_by]) for peer in peers]
    distances = [sum(peer.settings[option] != variant.settings[option] for option in schema.AXES) for peer in peers]
    closest = dict(sorted(zip(listed, distances, strict=True), reverse=True))
    return [peer for peer, value, distance in zip(peers, listed, distances, strict=True) if distance == closest[value]]
