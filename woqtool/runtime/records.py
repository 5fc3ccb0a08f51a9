"""Builds the structs that describe a model to the decoder. kernels/decoder/model.h explains their fields."""

from typing import Any


def record(backend: Any, kind: str, **fields: Any) -> Any:
    """Returns the compiled module's struct named `kind`, with these fields set. A None keeps the default."""
    made = getattr(backend, kind)()
    for name, value in fields.items():
        if value is not None:
            setattr(made, name, value)
    return made
