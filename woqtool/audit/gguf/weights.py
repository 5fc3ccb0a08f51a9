"""The `weights` stage of a GGUF: is each tensor as close to the source as its type explains?

Rounding a normal weight to b bits, scales included, leaves an error of about 2 ** (1 - b) of its size. The bounds are
multiples of that, with room above the worst of llama-quantize's files of GPT-2 and SmolLM2, in every type.
"""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from woqtool.audit import patterns
from woqtool.audit.finding import Finding
from woqtool.audit.patterns import Pattern
from woqtool.audit.ranking import Ranking
from woqtool.audit.weights import LEAST_COSINE, MOST_GAIN, REPAIRED, energy
from woqtool.base.errors import Unsupported
from woqtool.base.progress import notice_once, progress
from woqtool.quant.block_types import TYPES
from woqtool.quant.floats import contiguous, to_float32
from woqtool.sources.gguf_places import source_places, source_rows
from woqtool.sources.source import SourceModel
from woqtool.storage.gguf.header import TensorInfo
from woqtool.storage.gguf.names import Place, paired_rows
from woqtool.storage.gguf.reader import FLOAT_KINDS, GgufFile
from woqtool.storage.gguf.settings import ROPE_TENSORS, describe

Floats = NDArray[np.float32]

# In multiples of the expected error.
TENSOR_BOUND, STRETCH_BOUND = 3.0, 2.75
# A method that makes up for errors moves weights further. It shows in the median over a file's tensors.
CALIBRATED_TENSOR, CALIBRATED_STRETCH = 1.5, 0.9
MOST_CALIBRATED, MOST_MOVED, MOST_GROWTH = 2.5, 0.35, 1.15  # that median; then a tensor's further error, and gain
LEAST_BITS = 2.1  # below this, rounding leaves too little of a weight for those bounds
STRETCH = 32  # weights
FLOAT_STEP, FLOAT_LEAST = 2**-8 + 2**-10, 2**-24  # a float may have gone through both bf16 and fp16
# fp16's steps can't follow weights below this. A part of a tensor may be so small, such as a dead expert or the rows
# of unused tokens. It then counts towards the whole tensor's error only.
LEAST_WEIGHT = 2**-20
HEAD, EMBEDDING = "output.weight", "token_embd.weight"


@dataclass
class Distance:
    """Of a tensor from its source. It takes them in runs of rows."""

    tensor: TensorInfo
    size: float = 0
    stored_size: float = 0
    error: float = 0
    worst_stretch: float = 0
    lost_rows: int = 0
    changed_floats: int = 0

    def add(self, source: Floats, stored: Floats) -> None:
        error = stored - source
        self.size += energy(source)
        self.stored_size += energy(stored)
        self.error += energy(error)
        if self.tensor.kind in FLOAT_KINDS:
            self.changed_floats += int((~(np.abs(error) <= FLOAT_STEP * np.abs(source) + FLOAT_LEAST)).sum())
        elif (block := gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.tensor.kind]][0]) % STRETCH == 0:
            self.worst_stretch = max(self.worst_stretch, _worst_stretch(source, error, block, self._coarse_size))
        sizes, overlaps = ((source * values).sum(-1) for values in (source, stored))
        is_sizeable = sizes > max(sizes.mean() / 4, source.shape[-1] * LEAST_WEIGHT**2)
        self.lost_rows += int(((overlaps <= 0) & is_sizeable).sum())

    @property
    def _coarse_size(self) -> float:
        """A block whose largest weight is below this has a step that fp16 rounds by a quarter or more."""
        kind = TYPES.get(self.tensor.kind)
        return max(LEAST_WEIGHT, 2 * FLOAT_LEAST * kind.steps_to_largest if kind else 0)

    @property
    def relative(self) -> float:
        return math.sqrt(self.error / (self.size or 1))

    @property
    def expected(self) -> float:
        return 2 ** (1 - self.tensor.bits)

    @property
    def gain(self) -> float:
        """Of the source within the stored values."""
        return (self.size + self.stored_size - self.error) / 2 / self.size if self.size else 1

    def beyond_rounding(self) -> str | None:
        kind, expected = self.tensor.kind, self.expected
        if kind in FLOAT_KINDS:
            count = self.changed_floats
            return f"It is stored as floats, yet {count:,} of them differ from the source's" if count else None
        if self.tensor.bits < LEAST_BITS:
            return self.beyond_calibration()
        if not self.relative <= TENSOR_BOUND * expected:
            return f"Its values are {self.relative:.1%} from the source, and {kind} explains about {expected:.1%}"
        if not self.worst_stretch <= (STRETCH_BOUND * expected if self.tensor.bits >= 4 else 2):
            return f"A stretch of its values is further from the source than {kind} explains"
        if abs(self.gain - 1) > expected / 4 + 2 * expected**2:
            return f"Its values are {self.gain:.3g} times the source's"
        return self.beyond_calibration()

    def beyond_unknown_method(self) -> str | None:
        if not self.relative <= TENSOR_BOUND * self.expected + MOST_MOVED or self.gain > MOST_GROWTH:
            return f"Its values are {self.relative:.1%} from the source, more than any method moves them"
        return self.beyond_calibration()

    def beyond_calibration(self) -> str | None:
        """At 2 bits, making up for earlier layers can move a weight by its whole size. But the source stays in it."""
        if self.lost_rows:
            return f"{self.lost_rows:,} of its rows have nothing of the source's left in them"
        is_related = self.gain * self.size >= LEAST_COSINE * math.sqrt(self.size * self.stored_size)
        if is_related and (self.tensor.bits < LEAST_BITS or 1 / MOST_GAIN < self.gain < MOST_GAIN):
            return None
        return f"Its values are {self.relative:.1%} from the source, which no method explains"


def _worst_stretch(source: Floats, error: Floats, block: int, least: float) -> float:
    """The median error, over its block's largest weight or a usual block's. An importance matrix may give up any
    single weight. No block counts as smaller than `least`."""
    sizes = np.abs(source).reshape(-1, block).max(1, keepdims=True)
    medians = np.sort(np.abs(error).reshape(len(sizes), -1, STRETCH))[..., STRETCH // 2]
    return float(np.nan_to_num(medians / np.maximum(sizes, max(sizes.mean(), least)), nan=np.inf).max())


class WeightAudit:
    """Raises Unsupported for a source that woq can't put in GGUF's terms, or a type that can't be decoded."""

    def __init__(self, file: GgufFile, source: SourceModel) -> None:
        self._file, self._source = file, source
        self._places = source_places(source)
        by_name = {place.theirs: place for place in self._places}
        for name in file.tensors.keys() - by_name.keys():  # llama.cpp takes experts' gate and up fused, or apart
            if {name.replace("gate_up_exps", "up_exps"), name.replace("ffn_up_exps", "ffn_gate_up_exps")} & {*by_name}:
                raise Unsupported(f"the tensor {name}")
        file.paths()  # A file on the Hub is downloaded once, or each run of rows would be a request of its own.
        self._copy = None
        if HEAD in file.tensors and HEAD not in by_name:  # a tied head may have a copy
            self._copy = replace(by_name[EMBEDDING], theirs=HEAD)
            self._places.append(self._copy)

    def findings(self, ranking: Ranking | None = None) -> list[Finding]:
        file, known = self._file, {*ROPE_TENSORS, *(place.theirs for place in self._places)}
        found = [
            Finding(name, "weights", "The source has no such tensor.") for name in sorted(file.used_tensors() - known)
        ]
        distances: dict[Place, Distance] = {}
        with progress("Auditing", sum(tensor.size for tensor in file.tensors.values())) as advance:
            for place in self._places:
                if misfit := self._misfit(place):
                    found.append(Finding(place.theirs, "weights", misfit))
                else:
                    distances[place] = self.distance(place, ranking)
                    advance(file.tensors[place.theirs].size)
        is_calibrated, changed = self._is_calibrated(list(distances.values())), file.changed_tensors()
        for place, distance in distances.items():
            is_loose = is_calibrated and place.is_matrix and self._may_be_solved(distance.tensor)
            loosely = distance.beyond_calibration if file.record else distance.beyond_unknown_method
            fault = loosely() if is_loose else distance.beyond_rounding()
            if place.theirs in changed:
                fault = (
                    f"Its bytes are not those that woq wrote. Its values are {distance.relative:.1%} from the source"
                )
            pattern = self._pattern(place, distance) if fault or distance.relative > 0.5 else None
            if fault or pattern:
                cause = f": {pattern.description}" if pattern else ""
                message = f"{fault or 'It is far from the source'}{cause}. There it is {place.ours}."
                found.append(Finding(place.theirs, "weights", message, pattern.name if pattern else None))
            elif ranking and self._is_ranked(place):
                ranking.keep(place.layers, place.theirs, distance.relative)
        return found

    def profile(self) -> dict[str, float]:
        """By the source's names, so that a report can plot it beside a checkpoint's."""
        errors = {}
        for place in self._places:
            if self._is_ranked(place) and not self._misfit(place):
                _, _, source, stored = next(self._pieces(place))
                errors[place.layers[0]] = math.sqrt(energy(stored - source) / (energy(source) or 1))
        return {name: errors[name] for name in self._source.structure.sites if name in errors}

    def distance(self, place: Place, ranking: Ranking | None = None) -> Distance:
        distance = Distance(self._file.tensors[place.theirs])
        for expert, rows, source, stored in self._pieces(place):
            distance.add(source, stored)
            if ranking and self._is_ranked(place):
                ranking.add(place.layers[expert], rows, source, place.with_columns(stored - source, undo=True))
        return distance

    def _is_ranked(self, place: Place) -> bool:
        is_packed = place.theirs in self._file.tensors and self._file.tensors[place.theirs].kind not in FLOAT_KINDS
        return is_packed and place is not self._copy and place.layers[0] in self._source.structure.sites

    def _misfit(self, place: Place) -> str | None:
        if (tensor := self._file.tensors.get(place.theirs)) is None:
            return f"It is missing. In the source it is {place.ours}."
        return None if place.fits(tensor.shape) else f"It is {list(tensor.shape)}, and should be {list(place.shape)}."

    def _is_calibrated(self, distances: list[Distance]) -> bool:
        if settings := self._file.record.get("settings"):
            return bool(settings.get("exported")) or settings.get("method") != "rtn"
        packed = [x for x in distances if x.tensor.kind not in FLOAT_KINDS]
        ratios = [
            max(x.relative / CALIBRATED_TENSOR, x.worst_stretch / CALIBRATED_STRETCH) / x.expected for x in packed
        ]
        if not packed or statistics.median(x.relative / x.expected for x in packed) > MOST_CALIBRATED:
            return False
        if is_calibrated := statistics.median(ratios) > 1:
            notice_once(f"{self._file.label} looks calibrated, so the audit sees only large faults in its weights.")
        return is_calibrated

    def _may_be_solved(self, tensor: TensorInfo) -> bool:
        """An export holds as floats whatever no type can."""
        return tensor.kind not in FLOAT_KINDS or bool(self._file.record.get("settings", {}).get("exported"))

    def _pieces(self, place: Place) -> Iterator[tuple[int, Any, Floats, Floats]]:
        """Which layer and which of its rows, then the source's values and the stored ones, in the file's order."""
        if not place.is_matrix:
            source = place.arrange(to_float32(self._source.read(place.ours)))
            yield 0, slice(None), source, self._file.decode(place.theirs).reshape(source.shape)
            return
        first = 0
        for expert, rows in place.pieces():
            source = place.with_columns(to_float32(contiguous(source_rows(self._source, place, expert, rows))))
            stored = self._file.decode(place.theirs, slice(first, first + len(source)))
            first += len(source)
            if len(stored):  # a vocabulary may end early
                own = slice(rows.start, rows.start + len(stored)) if isinstance(rows, slice) else rows
                yield expert, own, source[: len(stored)], stored

    def _pattern(self, place: Place, distance: Distance) -> Pattern | None:
        if not place.theirs.startswith("blk.") or place.experts:
            return None
        source = to_float32(self._source.read(place.ours))
        expected, stored = place.arrange(source), self._file.decode(place.theirs).reshape(place.shape)
        readings = [(patterns.TRANSPOSED, expected.T)] if place.shape[:1] == place.shape[1:] else []
        key = {"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"}.get(place.theirs.split(".")[2])
        heads = describe(self._source.assets.resolved_config).settings.get(key or "")
        if isinstance(heads, int) and len(stored) % (2 * heads) == 0:
            order = paired_rows(len(stored), heads)
            readings += [(patterns.QK_ROW_ORDER, expected[rows]) for rows in (order, order.argsort())]
        elif place.rows is not None or place.column_runs is not None or place.change:
            plain = replace(place, rows=None, column_runs=None, change=None)
            readings.append((patterns.NOT_CONVERTED, plain.arrange(source)))
        return next((found for found, values in readings if energy(values - stored) < REPAIRED * distance.error), None)
