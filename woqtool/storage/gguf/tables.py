"""The gguf package's tables of types and names, without the rest of the package.

Importing `gguf` also imports its converters' libraries, which takes longer than mapping a model does. The two modules
of tables import only each other, so they are loaded here as parts of an empty package.
"""

import sys
from importlib import import_module, util
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["constants", "tensor_mapping"]

if TYPE_CHECKING:
    from gguf import constants, tensor_mapping
else:
    _package = sys.modules[f"{__name__}_package"] = ModuleType(f"{__name__}_package")
    _package.__path__ = list(util.find_spec("gguf").submodule_search_locations)
    constants, tensor_mapping = (import_module(f"{_package.__name__}.{name}") for name in __all__)
