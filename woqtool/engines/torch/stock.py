"""Another program's quantized folder, as stock transformers loads and runs it."""

import contextlib
import copy
import io
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from woqtool.base.errors import InputError, first_line
from woqtool.base.text import some_of
from woqtool.engines.torch.engine import TorchEngine
from woqtool.engines.torch.loading import use_threads
from woqtool.locations.model_files import CONFIG, ModelFiles
from woqtool.runtime.versions import require_loaders
from woqtool.sources.assets import Assets
from woqtool.tokenization.interface import Tokenizer


class StockEngine(TorchEngine):
    @classmethod
    def of_folder(cls, files: ModelFiles, assets: Assets, declared: Mapping[str, Any], threads: int) -> "StockEngine":
        """Loads with the config of `assets`, which names no remote code, plus the `declared` quantization config."""
        version = require_loaders(str(declared.get("quant_method")))
        use_threads(threads)
        files.fetch(dict.fromkeys(files.all_files(), 0))
        folder = files.path(CONFIG).parent
        config = copy.deepcopy(assets.config)
        config.quantization_config = dict(declared)
        options = {"dtype": torch.float32, "trust_remote_code": False, "output_loading_info": True}
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                model, loaded = assets.model_class.from_pretrained(folder, config=config, **options)
        except Exception as error:
            raise InputError(
                f"transformers can't load {files.label}: {first_line(error)}. Try --engine torch."
            ) from error
        files.require_unchanged()
        if missing := sorted(loaded["missing_keys"]):
            raise InputError(
                f"transformers would leave {some_of(missing, 2)} of {files.label} random. Try --engine torch."
            )
        return cls(model.eval(), assets, {"engine": "transformers", "engine_version": version, "threads": threads})

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.assets.stock_tokenizer()
