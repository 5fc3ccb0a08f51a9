"""The `weights` stage of a GGUF: is each tensor as close to the source as its type explains?"""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from woqtool.audit import patterns
from woqtool.audit.auditor import Piece, TensorCheck
from woqtool.audit.finding import Finding
from woqtool.audit.patterns import REPAIRED, Pattern
from woqtool.base.errors import Unsupported
from woqtool.base.progress import notice_once
from woqtool.quant.distance import Distance, energy
from woqtool.quant.floats import to_float32
from woqtool.quant.gguf.types import TENSOR_BOUND
from woqtool.quant.grid import Floats
from woqtool.sources.gguf_config import source_places
from woqtool.sources.source import SourceModel
from woqtool.storage.gguf.names import Place, paired_rows
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.settings import ROPE_TENSORS, describe

# Calibration moves weights further than rounding does. A file looks calibrated if its median tensor's whole error, or
# the error of its worst stretch, is more than this multiple of the error that its type explains.
CALIBRATED_TENSOR, CALIBRATED_STRETCH = 1.5, 0.9
MOST_CALIBRATED = 2.5  # A larger median is damage.
MOST_MOVED, MOST_GROWTH = 0.35, 1.15  # the further relative error, and the gain, that an unknown method may cause
HEAD, EMBEDDING = "output.weight", "token_embd.weight"


def expected_places(file: GgufFile, source: SourceModel) -> list[Place]:
    """Returns the tensors that the file should have. Raises Unsupported for a layout that woq can't compare."""
    places = {place.theirs: place for place in source_places(source)}
    for name in file.tensors.keys() - places.keys():  # llama.cpp takes the experts' gate and up fused, or apart.
        if {name.replace("gate_up_exps", "up_exps"), name.replace("ffn_up_exps", "ffn_gate_up_exps")} & {*places}:
            raise Unsupported(f"the tensor {name}")
    if HEAD in file.tensors and HEAD not in places:  # A tied head may have a copy of its own.
        places[HEAD] = replace(places[EMBEDDING], theirs=HEAD)
    return list(places.values())


def layout_findings(file: GgufFile, places: Sequence[Place]) -> list[Finding]:
    """Returns a finding for each tensor that is spare, missing or of the wrong shape."""
    spare = file.used_tensors() - {*ROPE_TENSORS, *(place.theirs for place in places)}
    faults = dict.fromkeys(sorted(spare), "The source has no such tensor.")
    for place in places:
        if (tensor := file.tensors.get(place.theirs)) is None:
            faults[place.theirs] = f"It is missing. In the source it is {place.ours}."
        elif not place.fits(tensor.shape):
            faults[place.theirs] = f"It is {list(tensor.shape)}, and should be {list(place.shape)}."
    return [Finding(name, "weights", message) for name, message in faults.items()]


class PlaceCheck(TensorCheck):
    def __init__(self, file: GgufFile, source: SourceModel, place: Place) -> None:
        self._file, self._source, self._place = file, source, place
        self.name, self.size, self.grid = place.theirs, file.tensors[place.theirs].size, file.tensors[place.theirs].grid
        self.is_packed = self.name in file.layers
        site = source.structure.sites.get(place.layers[0])
        is_copy = self.name == HEAD and site is not None and site.role == "embedding"
        self.modules = place.layers if self.is_packed and site and not is_copy else []
        self.distance = Distance(self.grid)

    def pieces(self) -> Iterator[Piece]:
        place, modules, first = self._place, self._place.layers, 0
        if not place.is_matrix:
            source = place.arrange(to_float32(self._source.read(place.ours)))
            yield Piece(modules[0], slice(None), source, self._file.decode(self.name).reshape(source.shape))
            return
        for expert, rows in place.pieces():
            source = place.with_columns(self._source.module_rows(modules[expert], rows))
            stored = self._file.decode(self.name, slice(first, first + len(source)))
            first += len(source)
            if len(stored):  # A vocabulary may end early.
                present = slice(rows.start, rows.start + len(stored)) if isinstance(rows, slice) else rows
                yield Piece(modules[expert], present, source[: len(stored)], stored)

    def add(self, piece: Piece) -> Floats:
        self.distance.add(piece.source, piece.stored, error := piece.stored - piece.source)
        return self._place.with_columns(error, undo=True)

    def finding(self, is_calibrated: bool, is_changed: bool) -> Finding | None:
        """Returns None for a healthy tensor. `is_changed` says that the tensor fails woq's checksum."""
        off = f"Its values are {self.distance.relative:.1%} from the source"
        fault = f"Its bytes are not those that woq wrote. {off}" if is_changed else self._fault(is_calibrated)
        pattern = self._pattern() if fault or self.distance.relative > 0.5 else None
        if not fault and not pattern:
            return None
        cause = f": {pattern.description}" if pattern else ""
        message = f"{fault or 'It is far from the source'}{cause}. There it is {self._place.ours}."
        return Finding(self.name, "weights", message, pattern.name if pattern else None)

    def _fault(self, is_calibrated: bool) -> str | None:
        grid, distance = self.grid, self.distance
        may_be_solved = self.is_packed or self._file.settings.get("exported")  # An export has solved layers as floats.
        if not (is_calibrated and self._place.is_matrix and may_be_solved):
            return grid.beyond_rounding(distance)
        is_far = not distance.relative <= TENSOR_BOUND * grid.expected_error + MOST_MOVED or distance.gain > MOST_GROWTH
        if is_far and not self._file.record:
            return f"Its values are {distance.relative:.1%} from the source, more than any method moves them"
        return grid.beyond_calibration(distance)

    def _pattern(self) -> Pattern | None:
        place = self._place
        if not self.name.startswith("blk.") or place.experts:
            return None
        source = to_float32(self._source.read(place.ours))
        expected, stored = place.arrange(source), self._file.decode(self.name).reshape(place.shape)
        readings = [(patterns.TRANSPOSED, expected.T)] if place.shape[:1] == place.shape[1:] else []
        key = {"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"}.get(self.name.split(".")[2])
        heads = describe(self._source.assets.resolved_config).settings.get(key or "")
        if isinstance(heads, int) and len(stored) % (2 * heads) == 0:
            order = paired_rows(len(stored), heads)
            readings += [(patterns.QK_ROW_ORDER, expected[rows]) for rows in (order, order.argsort())]
        elif place.rows is not None or place.column_runs is not None or place.change:
            plain = replace(place, rows=None, column_runs=None, change=None)
            readings.append((patterns.NOT_CONVERTED, plain.arrange(source)))
        repaired = REPAIRED * self.distance.error
        return next((pattern for pattern, values in readings if energy(values - stored) < repaired), None)


def is_calibrated(file: GgufFile, checks: Sequence[PlaceCheck]) -> bool:
    """Whether a method has moved the file's weights. Another program's file doesn't say, so its errors must show it."""
    if file.settings:
        return bool(file.settings.get("exported")) or file.settings.get("method") != "rtn"
    packed = [(check.distance, check.grid.expected_error) for check in checks if check.is_packed]
    if not packed or statistics.median(x.relative / expected for x, expected in packed) > MOST_CALIBRATED:
        return False
    ratios = [max(x.relative / CALIBRATED_TENSOR, x.worst / CALIBRATED_STRETCH) / expected for x, expected in packed]
    if looks_calibrated := statistics.median(ratios) > 1:
        notice_once(f"{file.label} looks calibrated, so the audit sees only large faults in its weights.")
    return looks_calibrated
