"""llama.cpp's programs, and GGUFs that the gguf package reads and rewrites."""

import importlib.util
import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import numpy as np
import pytest

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp's programs on PATH")
needs_bindings = pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="needs `make llama-cpp`")


def llama_cpp(program, *arguments):
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout if program == "llama-tokenize" else done.stdout + done.stderr


def saved_log_probabilities(path, windows, length, vocabulary):
    """llama-perplexity's. After a header and the tokens, each scored position has two floats and then 16-bit steps."""
    rows = np.fromfile(path, np.uint16, offset=20 + 4 * windows * length).reshape(windows, -1, vocabulary + 4)
    grid = rows[..., :4].copy().view(np.float32)
    return rows[..., 4:] * grid[..., :1] + grid[..., 1:]


@contextmanager
def llama_server(path, *options):
    """Yields a function that posts to it, and has its `url`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def post(route, **body):
        request = urllib.request.Request(f"{post.url}/{route}", json.dumps(body).encode())
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30))

    post.url = f"http://127.0.0.1:{port}"
    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "--offline", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with suppress(OSError):
                    post("tokenize", content="a")
                    break
                assert server.poll() is None
                time.sleep(0.05)
            yield post
        finally:
            server.kill()


def decoded(path):
    return {x.name: gguf.dequantize(x.data, x.tensor_type) for x in gguf.GGUFReader(path).tensors}


def kinds(path):
    return {x.name: x.tensor_type.name for x in gguf.GGUFReader(path).tensors}


def rewrite(path, output, keys=None, tensors=None, keep_record=False, more=None, **options):
    """As another program's file. `keys` has new values, and `tensors` functions of the bytes. None drops either.
    `more` has tensors of a GGUFReader to add, by their new names."""
    reader, keys, tensors = gguf.GGUFReader(path), dict(keys or {}), tensors or {}
    keys |= {} if keep_record else {"woq": None}
    writer = gguf.GGUFWriter(
        output, keys.get("general.architecture") or reader.fields["general.architecture"].contents(), **options
    )
    for name, field in reader.fields.items():
        value = keys.pop(name, field.contents())
        if value is not None and not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, value, field.types[0], field.types[1] if field.types[1:] else None)
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if (change := tensors.get(tensor.name, np.array)) is not None:
            writer.add_tensor(
                tensor.name, np.ascontiguousarray(change(np.array(tensor.data))), raw_dtype=tensor.tensor_type
            )
    for name, tensor in (more or {}).items():
        writer.add_tensor(name, np.array(tensor.data), raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output


def unpermuted(heads):
    return lambda rows: rows.reshape(heads, -1, 2, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)


def one_row_lost(rows):
    rows[5] = 0
    return rows


def five_faults(heads, kv_heads):
    """Arguments of `rewrite`, and the stage and places of the findings."""
    q, k, down = (f"blk.1.{name}.weight" for name in ("attn_q", "attn_k", "ffn_down"))
    base, pre, template = "llama.rope.freq_base", "tokenizer.ggml.pre", "tokenizer.chat_template"
    return {
        "unpermuted Q and K": ({"tensors": {q: unpermuted(heads), k: unpermuted(kv_heads)}}, "weights", {q, k}),
        "a wrong RoPE base": ({"keys": {base: 500_000.0}}, "config", {base}),
        "a wrong pre-tokenizer": ({"keys": {pre: "llama-bpe"}}, "tokenizer", {pre}),
        "a missing template": ({"keys": {template: None}}, "template", {template}),
        "one damaged tensor": ({"tensors": {down: one_row_lost}}, "weights", {down}),
    }
