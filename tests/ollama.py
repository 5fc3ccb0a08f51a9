"""A real Ollama on a loopback port, with a scratch folder for its models."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import pytest

needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on PATH")


class Ollama:
    def __init__(self, folder):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.host = f"127.0.0.1:{probe.getsockname()[1]}"
        self.environment = os.environ | {"OLLAMA_HOST": self.host, "OLLAMA_MODELS": str(folder / "models")}
        self.environment |= {"HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}

    def create(self, modelfile, name="model"):
        done = subprocess.run(["ollama", "create", name, "-f", modelfile], env=self.environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[-500:]

    def post(self, route, **body):
        """Returns the reply, which has the key `error` if Ollama refuses."""
        request = urllib.request.Request(
            f"http://{self.host}/api/{route}", json.dumps({"model": "model"} | body).encode()
        )
        try:
            return json.load(urllib.request.urlopen(request, timeout=300))
        except urllib.error.HTTPError as refusal:
            return json.load(refusal)

    def chat(self, messages, options=(), **body):
        options = {"num_thread": 1, **dict(options)}
        return self.post("chat", messages=messages, stream=False, truncate=False, options=options, **body)

    def prompt(self, messages, **body):
        reply = self.chat(messages, _debug_render_only=True, **body)
        return reply["_debug_info"]["rendered_template"] if "_debug_info" in reply else reply


@contextmanager
def ollama_server(folder, **environment):
    ollama = Ollama(folder)
    ollama.environment |= environment
    with (folder / "ollama.log").open("w") as log:
        process = subprocess.Popen(["ollama", "serve"], env=ollama.environment, stdout=log, stderr=log)
    try:
        for _ in range(600):
            assert process.poll() is None, (folder / "ollama.log").read_text()
            with suppress(OSError), urllib.request.urlopen(f"http://{ollama.host}/api/version", timeout=60):
                break
            time.sleep(0.1)
        yield ollama
    finally:
        process.terminate()
        process.wait()
