"""The decoder's plain records, whose fields kernels/decoder/model.h explains."""

from typing import Any


def record(backend: Any, kind: str, **fields: Any) -> Any:
    """A field that is None keeps its default."""
    made = getattr(backend, kind)()
    for name, value in fields.items():
        if value is not None:
            setattr(made, name, value)
    return made
