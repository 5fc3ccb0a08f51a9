"""Sound and broken deployments of one model, on the real llama-server and the real Ollama."""

import shlex
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.ggufs import llama_server
from tests.ollama import ollama_server
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.opening import open_quantized


@dataclass(frozen=True)
class LlamaServer:
    file: str  # the name of the file that is said to be served, without its extension
    options: str = ""
    holds: str | None = None  # the file that is served, if that is another

    def __str__(self):
        return f"llama-server, {self.file} {self.options}".strip() + (f", holding {self.holds}" if self.holds else "")

    @contextmanager
    def running(self, folder, source):
        with llama_server(folder / f"{self.holds or self.file}.gguf", "-c", "4096", *shlex.split(self.options)) as post:
            yield post.url


@dataclass(frozen=True)
class Ollama:
    file: str
    line: str = ""  # added to woq's Modelfile
    environment: dict = field(default_factory=dict)
    holds: str | None = None

    def __str__(self):
        settings = [self.file, self.line, *(f"{name}={value}" for name, value in self.environment.items())]
        return f"Ollama, {' '.join(filter(None, settings))}{f', holding {self.holds}' if self.holds else ''}"

    @contextmanager
    def running(self, folder, source):
        path = (folder / f"{self.holds or self.file}.gguf").resolve()
        target = open_quantized(path)
        text = target.modelfile(["model.gguf"], target.source(source), RuntimeOptions(engine="torch")).text
        with tempfile.TemporaryDirectory() as scratch, ollama_server(Path(scratch), **self.environment) as ollama:
            Path(scratch, "model.gguf").symlink_to(path)
            Path(scratch, "Modelfile").write_text(f"{text}\nPARAMETER num_thread 1\n{self.line}\n")
            ollama.create(Path(scratch, "Modelfile"))
            yield f"http://{ollama.host}/v1"


TYPES = ("F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "Q2_K")
EIGHT_BIT_CACHE = "-fa on -ctk q8_0 -ctv q8_0"
SOUND = (
    *map(LlamaServer, TYPES[::-1]),
    LlamaServer("Q8_0", EIGHT_BIT_CACHE),
    LlamaServer("F16", EIGHT_BIT_CACHE),
    LlamaServer("Q4_K_M", f"{EIGHT_BIT_CACHE} -np 2 -b 512 -ub 100"),
    LlamaServer("Q8_0", "-fa off -np 1"),
    LlamaServer("Q4_0", "-fa off -ctk q8_0 --no-repack"),
    LlamaServer("Q8_0", "-b 32 -ub 8 -np 8 -kvu"),
    LlamaServer("Q4_K_M", "-c 2048 -np 4 --no-cache-prompt"),
    Ollama("Q8_0"),
    Ollama("Q4_K_M", "PARAMETER repeat_penalty 1.1", {"OLLAMA_NUM_PARALLEL": "4"}),
    Ollama("Q8_0", "", {"OLLAMA_FLASH_ATTENTION": "1", "OLLAMA_KV_CACHE_TYPE": "q8_0"}),
)
BROKEN = (
    LlamaServer("Q8_0", "--rope-freq-base 10000"),
    LlamaServer("Q4_K_M", "--rope-freq-base 80000"),
    LlamaServer("Q8_0", "--no-jinja --chat-template chatml"),
    LlamaServer("Q4_K_M", "-fa on -ctk q4_0 -ctv q4_0"),
    LlamaServer("Q8_0", "-c 512 -np 1 --context-shift"),
    LlamaServer("Q8_0", "--override-kv tokenizer.ggml.pre=str:llama-bpe"),
    LlamaServer("Q8_0", "--ignore-eos"),
    LlamaServer("Q8_0", holds="F16"),
    LlamaServer("Q8_0", holds="Q8_0-damaged"),
    Ollama("Q8_0", "PARAMETER num_ctx 512"),
    Ollama("Q8_0", 'SYSTEM "You are a pirate."'),
    Ollama("Q8_0", 'PARAMETER stop ","'),
    Ollama("Q4_K_M", holds="Q8_0"),
)
