"""Plans a GGUF, and writes it without ever holding it whole in memory."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.base.progress import progress
from woqtool.quant.floats import to_float32
from woqtool.quant.gguf.table import MXFP4, TYPES
from woqtool.quant.gguf.types import BF16, F16, F32, FLOAT_TYPES_BY_DTYPE, FloatType, GgufType
from woqtool.quant.layer import Layer
from woqtool.storage.checkpoint.format import EXPERTS
from woqtool.storage.gguf.header_writer import HeaderWriter, aligned
from woqtool.storage.gguf.mixes import MIXES, type_in_mix
from woqtool.storage.gguf.names import Place
from woqtool.storage.inventory import GGUF
from woqtool.storage.plan import Matrix, Plan, Values
from woqtool.storage.safetensors import as_bytes


@dataclass(frozen=True)
class GgufLayer(Layer):
    grid: GgufType
    unit: int  # `Place.unit`: the number of columns that stay together, which the type's block size must divide
    is_mxfp4_in_source: bool = False

    def with_type(self, kind: GgufType) -> "GgufLayer":
        """Returns the layer in that type, or in the source's own MXFP4 if that is no larger, since it loses nothing."""
        return replace(self, grid=MXFP4 if self.is_mxfp4_in_source and kind.bits >= MXFP4.bits else kind)


@dataclass(frozen=True, kw_only=True)
class GgufPlan(Plan):
    """A plan whose layers and floats have the model's own names. Each float has the type that the file stores."""

    format = GGUF
    layers: Mapping[str, GgufLayer]
    places: Sequence[Place]
    header: HeaderWriter

    @property
    def file_bytes(self) -> int:
        sizes = (aligned(kind.nbytes(1, place.size)) for place, kind in self._types.items())
        return self.header.nbytes + sum(sizes) + sum(aligned(x.nbytes) for x in self.header.rope_tensors.values())

    def choices(self, name: str) -> list[GgufLayer]:
        layer = self.layers[name]
        kinds = [kind for kind in TYPES.values() if layer.unit % kind.block_size == 0 and kind != BF16]
        return list(dict.fromkeys(map(layer.with_type, kinds)))

    def sharing_key(self, name: str) -> Hashable:
        """llama.cpp fuses no layers, but a stack of experts is one tensor."""
        return name.rpartition(".")[0] if EXPERTS in name else name

    def matrices(self) -> Iterator[Matrix]:
        for place, kind in self._types.items():
            if place.is_matrix and kind != MXFP4:
                modules = place.layers
                yield Matrix(place.ours, kind, [(modules[expert], rows) for expert, rows in place.pieces()])

    def bytes_as_mix(self, mix: str, head_is_chosen: bool) -> int:
        """Returns the size of llama-quantize's file of that mix, which has no key `woq`, if this can be as small."""
        settings = self.header.model.described.settings
        names = {name: place.theirs for place in self.places for name in place.layers}
        head = "output.weight" if "output.weight" in names.values() else "token_embd.weight"
        free = {name: x for name, x in self.layers.items() if x.role == "linear" or not head_is_chosen}
        theirs = self.with_layers(
            layer.with_type(type_in_mix(mix, names[name], layer.unit, settings, names[name] == head))
            for name, layer in free.items()
        )
        smallest = (min(self.choices(name), key=lambda layer: layer.nbytes) for name in free)
        return max(theirs.file_bytes - self.header.record_bytes, self.with_layers(smallest).file_bytes)

    def write(self, file: BinaryIO, values: Values, description: str) -> None:
        tensors = [(place.theirs, kind, self._runs(place, values)) for place, kind in self._types.items()]
        tensors += [(name, F32, iter([factors])) for name, factors in self.header.rope_tensors.items()]
        checksums = {}
        file.seek(self.header.nbytes)
        with progress(description, self.file_bytes) as advance:
            for name, _, runs in tensors:
                checksum = xxhash.xxh3_64()
                for rows in runs:
                    advance(file.write(data := as_bytes(rows)))
                    checksum.update(data)
                file.write(bytes(aligned(file.tell()) - file.tell()))
                checksums[name] = checksum.hexdigest()
        assert file.tell() == self.file_bytes
        source = {**self.source, "fingerprint": fingerprint} if (fingerprint := values.fingerprint()) else self.source
        types = {name: kind for name, kind, _ in tensors}
        file.seek(0)
        file.write(self.header.encode(self._file_type(), types, checksums, source, self.settings))

    @cached_property
    def _types(self) -> dict[Place, GgufType]:
        return {
            place: FLOAT_TYPES_BY_DTYPE[self.floats[place.ours].dtype]
            if place.ours in self.floats
            else self.layers[place.layers[0]].grid
            for place in self.places
        }

    def _runs(self, place: Place, values: Values) -> Iterator[NDArray[Any]]:
        """Yields a tensor's rows as the file stores them."""
        if place.ours not in self.floats:
            for name in place.layers:
                weights = values.quantized(self.layers[name], place.rows)
                yield from (place.with_columns(weight.pack()) for weight in weights)
            return
        kind = FLOAT_TYPES_BY_DTYPE[self.floats[place.ours].dtype]
        runs = map(to_float32, values.floats(place.ours))
        if place.experts or (place.is_matrix and place.rows is None and not place.flipped):
            for run in runs:
                yield kind.convert(place.ours, replace(place, shape=(len(run), *place.shape[1:])).arrange(run))
        else:
            yield kind.convert(place.ours, place.arrange(np.concatenate(list(runs))))

    def _file_type(self) -> str:
        """Returns the type or mix that was asked for, or else the type with most of the blocks' quantized weights."""
        weights = Counter[GgufType]()
        for place, kind in self._types.items():
            if place.theirs.startswith("blk.") and not isinstance(kind, FloatType):
                weights[kind] += place.size
        asked = self.settings.get("gguf_type") or "auto"
        if asked in MIXES:
            return asked
        kind = TYPES.get(asked) or max(weights, key=weights.__getitem__, default=F16)
        return kind.file_type or kind.name
