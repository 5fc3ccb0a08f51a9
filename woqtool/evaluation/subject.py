"""A model to be scored: a checkpoint, or a float model. Naming one is quick; loading it is a step of its own."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine.interface import Engine
from woqtool.engine.runtime import RuntimeOptions
from woqtool.errors import InputError
from woqtool.models.engines import load_checkpoint_engine, load_float_engine

if TYPE_CHECKING:
    from woqtool.models.source import SourceModel


class Subject:
    def __init__(self, model: str | Path, adapter: str | Path | None = None) -> None:
        """`adapter` belongs to this float model, or to this checkpoint's source."""
        self._adapter = adapter
        self.label = str(model)
        path = Path(model).expanduser()
        self.checkpoint: Checkpoint | None = None
        if path.is_file() or (path.suffix.lower() == ".safetensors" and not path.is_dir()):
            self.checkpoint = Checkpoint(model)
        else:
            from woqtool.models.locate import locate

            self._location = locate(model, adapter=adapter)

    @cached_property
    def float_model(self) -> "SourceModel":
        from woqtool.models.source import SourceModel

        return SourceModel(self._location)

    def source(self, given: str | Path | None) -> "SourceModel":
        """The float model that this one is compared with."""
        from woqtool.models.source import open_source_of

        if self.checkpoint is not None:
            return open_source_of(self.checkpoint, given, self._adapter)
        if given is None:
            return self.float_model
        other = Subject(given)
        if other.checkpoint is not None:
            raise InputError(f"--source must be a float model, and {given} is a checkpoint.")
        return other.float_model

    def load(self, options: RuntimeOptions) -> Engine:
        if self.checkpoint is not None:
            return load_checkpoint_engine(self.checkpoint, options)
        return load_float_engine(self.float_model, options)
