"""Runs an OpenAI-compatible server for a benchmark, on a free port of the loopback."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import openai


@contextmanager
def running(command: list[object]) -> Iterator[openai.OpenAI]:
    """Returns a client once the server, whose model must be named `model`, has answered one short request."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    words = list(map(str, [*command, "--port", port]))
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _answers(client):
                if process.poll() is not None:
                    sys.exit(f"This server ended at its start: {' '.join(words)}")
                time.sleep(0.2)
            yield client
        finally:
            process.kill()


def _answers(client: openai.OpenAI) -> bool:
    try:
        client.completions.create(model="model", prompt="Once upon a time", max_tokens=4)
    except (openai.APIConnectionError, openai.InternalServerError):
        return False
    return True
