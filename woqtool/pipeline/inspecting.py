"""`woq inspect`: what a checkpoint, a GGUF or another program's folder holds."""

from typing import Any

from woqtool.base.errors import DamagedFileError, VerificationError
from woqtool.targets.opening import open_stored


def inspect_model(path: str, verify: bool) -> dict[str, Any]:
    """Returns what `woq inspect --json` prints."""
    try:
        details = {"path": path} | open_stored(path).inspect(verify)
    except DamagedFileError as error:
        raise (VerificationError(str(error)) if verify else error) from None
    return details | ({"verified": not details["damaged"]} if verify else {})
