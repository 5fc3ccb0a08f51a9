"""A data set on the Hub, read only as far as it is needed."""

from collections.abc import Iterator
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from woqtool.errors import InputError, MachineError, first_line
from woqtool.models.location import HUB_TIMEOUT_SECONDS


def stream_dataset(name: str) -> Iterator[dict[str, Any]]:
    """The records of OWNER/NAME or OWNER/NAME:SUBSET: its training split, or else its first."""
    repository, _, subset = name.partition(":")
    try:  # left to itself, `datasets` retries for minutes
        commit = hub.dataset_info(repository, timeout=HUB_TIMEOUT_SECONDS).sha
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise InputError(
            f"{name} is neither a file here nor a data set on the Hub. "
            "Check the spelling; for a private or gated one, run `hf auth login`."
        ) from error
    except Exception as error:
        raise _unreachable(name, error) from error

    import datasets

    try:
        splits = datasets.load_dataset(repository, subset or None, revision=commit, streaming=True)
        yield from splits["train" if "train" in splits else next(iter(splits))]
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        raise InputError(
            f"The data set {name} can't be read: {first_line(error)}. A subset is named as {repository}:SUBSET."
        ) from error
    except OSError as error:
        raise _unreachable(name, error) from error


def _unreachable(name: str, error: Exception) -> MachineError:
    return MachineError(
        f"{name} is no file here, and can't be fetched from the Hub ({first_line(error)}). "
        "Check the name and the network, or give a file."
    )
