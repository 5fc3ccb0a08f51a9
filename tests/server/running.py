"""`woq serve` in a process of its own, on a free port of the loopback."""

import http.client
import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import openai

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


class Server:
    def __init__(self, process):
        self.process, self.log = process, ""
        while not (found := re.search(r"Serving (.*) at http://.*:(\d+)/v1", self.log)):
            line = process.stderr.readline()
            assert line, self.log
            self.log += line
        self.name, self.port = found[1], int(found[2])
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.client = openai.OpenAI(base_url=self.url, api_key="none", max_retries=0)

    def complete(self, prompt, **options):
        return self.client.completions.create(model=self.name, prompt=prompt, **options)

    def chat(self, said, **options):
        messages = [{"role": "user", "content": said}] if isinstance(said, str) else said
        return self.client.chat.completions.create(model=self.name, messages=messages, **options)

    def send(self, path, body=None, method=None, **headers):
        """The connection, with the request sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection

    def ask(self, path, body=None, **headers):
        connection = self.send(path, body, **headers)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        return response.status, json.loads(text) if text.startswith("{") else text

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (.*)", self.ask("/metrics")[1], re.MULTILINE)[1])

    def wait_until(self, name, value):
        for _ in range(6000):
            if self.metric(name) == value:
                return
            time.sleep(0.01)
        raise AssertionError(f"{name} never came to {value}")


@contextmanager
def serving(checkpoint, *options):
    command = [sys.executable, "-m", "woqtool", "serve", checkpoint, "--port=0", "--threads=1", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.kill()
