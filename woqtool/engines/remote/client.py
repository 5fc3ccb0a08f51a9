"""Requests to an OpenAI-compatible server. The key goes to the URL that was given and nowhere else."""

import http.client
import ipaddress
import json
import math
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from woqtool.base.errors import InputError, MachineError
from woqtool.base.progress import notice_once

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 4  # concurrent requests
KEY_VARIABLE = "WOQ_TARGET_API_KEY"
SHORTEST_SECRET = 8  # a shorter key is a placeholder, and may be an ordinary word
TIMEOUT_VARIABLE = "WOQ_SERVER_TIMEOUT"
TIMEOUT_SECONDS = 120
WAITS = (0.5, 1, 2, 4, 8)  # seconds before each retry, unless the server's Retry-After asks for more
LONGEST_WAIT = 60
MAX_REPLY_BYTES = 256_000_000
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504, 529)


class Refused(InputError):
    """The server rejected a request, with a status that a retry would not change."""

    cause = ""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        return None


def is_url(text: object) -> bool:
    return str(text).lower().startswith(("http://", "https://"))


def base_url(url: str) -> str:
    """Returns the API's base URL, given that URL, the server's bare address, or the URL of a completions endpoint."""
    if "@" in url or "?" in url or "#" in url:
        raise InputError(f"A server's URL goes in reports, so it takes no name, password or query. Set {KEY_VARIABLE}.")
    try:
        parts = urlsplit(url)
        is_valid = parts.hostname and parts.port != 0 and url.isascii() and url.isprintable() and " " not in url
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{url} is no valid URL. Write it as in http://127.0.0.1:8000/v1.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def concurrently(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    threads = ThreadPoolExecutor(AT_ONCE)
    try:
        yield from threads.map(work, items)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _proxies(url: str, key: str) -> dict[str, str]:
    """Returns the environment's proxies for this server. A proxy only tunnels HTTPS, but would read a key in HTTP."""
    parts = urlsplit(url)
    proxies = urllib.request.getproxies()
    if _is_loopback(str(parts.hostname)) or urllib.request.proxy_bypass(parts.netloc):
        return {}
    if key and parts.scheme == "http" and "http" in proxies:
        raise InputError(
            f"The proxy in http_proxy would read the key for {url}. Use https, or add {parts.hostname} to no_proxy."
        )
    return proxies


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


class Client:
    def __init__(self, url: str, key: str, key_advice: str) -> None:
        """`key` is empty if there is none. `key_advice` tells the user what to do if the server then asks for one."""
        self.url, self._key, self._key_advice = url, key, key_advice
        self.root = url.removesuffix("/v1")  # where servers have the routes that OpenAI's API lacks
        timeout = os.environ.get(TIMEOUT_VARIABLE, "").strip() or str(TIMEOUT_SECONDS)
        if not re.fullmatch(r"\d{1,5}(\.\d+)?", timeout) or not float(timeout):
            raise InputError(f"{TIMEOUT_VARIABLE} must be a number of seconds, such as 300, not {timeout!r}.")
        self._timeout = float(timeout)
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler(_proxies(url, key)))

    def ask(
        self,
        route: str,
        body: Mapping[str, Any] | None,
        read: Callable[[Any], T],
        is_final: Callable[[str], object] = lambda _: False,
    ) -> T:
        """Sends a request and returns `read` of the reply's JSON. Retries if `read` fails, and on a transient error
        unless its words show that it `is_final`."""
        for wait in (*WAITS, None):
            asked_wait = 0.0
            try:
                return read(self.ask_once(self.url + route, body))
            except urllib.error.HTTPError as error:
                cause = self._describe(error)
                if error.code in (401, 403) and self._key:
                    raise InputError(f"{self.url} refuses the key ({cause}). Correct {KEY_VARIABLE}.") from None
                if error.code in (401, 403):
                    raise InputError(f"{self.url} asks for a key ({cause}). {self._key_advice}") from None
                if error.code not in RETRIED_STATUSES or is_final(cause):
                    refusal = Refused(f"{self.url}{route} answers {cause}. Check the URL and --served-name.")
                    refusal.cause = cause
                    raise refusal from None
                asked_wait = float(after) if (after := error.headers.get("Retry-After", "")).isdecimal() else 0
            except (OSError, http.client.HTTPException) as error:
                cause = self.quoted(str(error))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
                cause = f"a broken reply: {self.quoted(str(error))}"
            if wait is not None:
                notice_once(f"{self.url} didn't answer well ({cause}). Trying again.")
                time.sleep(min(max(wait, asked_wait), LONGEST_WAIT))
        way_out = f"Check the server, or raise {TIMEOUT_VARIABLE}." if "timed out" in cause else "Check the server."
        raise MachineError(f"{self.url} failed {len(WAITS) + 1} times in a row ({cause}). {way_out}")

    def ask_once(self, url: str, body: Mapping[str, Any] | None, most_seconds: float = math.inf) -> Any:
        timeout = min(self._timeout, most_seconds)
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
        deadline = time.monotonic() + timeout
        data = bytearray()
        with self._opener.open(request, timeout=timeout) as response:
            while piece := response.read1(1 << 20):
                data += piece
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
                if len(data) > MAX_REPLY_BYTES:
                    raise ValueError(f"it is over the limit of {MAX_REPLY_BYTES:,} bytes")
        return json.loads(data)

    def without_key(self, text: str) -> str:
        """Redacts the key from a server's text, since a server may repeat what it was sent."""
        forms = self._key, json.dumps(self._key)[1:-1].replace("/", "\\/"), quote(self._key, safe="")
        pattern = "|".join(map(re.escape, forms)) if len(self._key) >= SHORTEST_SECRET else "(?!)"
        return re.sub(pattern, "[the key]", text)

    def quoted(self, text: str) -> str:
        """Returns the start of a server's text, on one line and without the key."""
        return " ".join(self.without_key(text).split())[:200]

    def _describe(self, error: urllib.error.HTTPError) -> str:
        words = ""
        with error, suppress(OSError, http.client.HTTPException):
            words = self.quoted(error.read(1 << 16).decode(errors="replace"))
        return f"HTTP {error.code}{f': {words}' if words else ''}"
