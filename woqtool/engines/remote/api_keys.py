"""Decides which API key, if any, is sent to a server that is being scored."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress

from woqtool.base.errors import InputError
from woqtool.engines.remote.client import KEY_VARIABLE, base_url, is_url

SERVE_VARIABLE = "WOQ_API_KEY"  # the key of `woq serve`, which is never sent to a server
UNNAMED = ""  # stands for the URL of a bare key, which is one given without URL=


def key_for(url: str, beside: Iterable[object] = ()) -> str:
    """Returns the server's key, or "". A bare key is withheld if the run's other models, `beside`, name another
    server."""
    keys = _read_keys()
    is_alone = all(base_url(str(other)) == url for other in beside if is_url(other))
    return keys.get(url) or (keys.get(UNNAMED, "") if is_alone else "")


def all_keys() -> list[str]:
    return [*_read_keys().values(), os.environ.get(SERVE_VARIABLE, "").strip()]


def key_digest(key: str, salt: str) -> str:
    """Returns a digest that identifies a key to a cluster's nodes, so that the key itself is never sent to them."""
    return hashlib.sha256(f"{salt} {key}".encode()).hexdigest()


def key_with_digest(digest: str, salt: str, url: str) -> str:
    """Returns this node's copy of the key that the run uses. The node's other keys are for other servers."""
    for key in ("", *_read_keys().values()):
        if key_digest(key, salt) == digest:
            return key
    raise InputError(f"A node of the cluster lacks this run's key for {url}. Set the same {KEY_VARIABLE} on each node.")


def missing_key_advice(url: str) -> str:
    if _read_keys():
        return (
            f"{KEY_VARIABLE} doesn't name this server, and a bare key goes to one server only. "
            f"Give each its own, as in {KEY_VARIABLE}='{url}=KEY OTHER_URL=OTHER_KEY'."
        )
    if os.environ.get(SERVE_VARIABLE, "").strip():
        return f"{SERVE_VARIABLE} is now only the key of `woq serve`, and is sent nowhere. Set {KEY_VARIABLE}."
    return f"Set {KEY_VARIABLE}."


def _read_keys() -> dict[str, str]:
    """Returns the keys by URL, from one bare key or from URL=KEY pairs. No error message quotes the variable."""
    setting = os.environ.get(KEY_VARIABLE, "").strip()
    if not setting:
        return {}
    keys = dict(map(_read_pair, setting.split())) if "://" in setting else {UNNAMED: setting}
    if not all(key.isascii() and key.isprintable() for key in keys.values()):
        raise InputError(f"{KEY_VARIABLE} holds characters that no key has. Set it again.")
    return keys


def _read_pair(pair: str) -> tuple[str, str]:
    url, _, key = pair.partition("=")
    with suppress(InputError):
        # A URL in the key means two pairs with a wrong separator, and the first server would be sent both keys.
        if is_url(url) and key and "://" not in key:
            return base_url(url), key
    raise InputError(f"{KEY_VARIABLE} must be one key, or pairs of the form URL=KEY with spaces between them.")
