"""The real Hub client, against a small server on loopback."""

import hashlib
import json
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_api

import woqtool
from tests import ggufs, tiny

COMMIT = "ab" * 20


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        path = self.path.partition("?")[0]
        files = self.server.adapter if "org/adapter" in path else self.server.files
        if self.server.busy(path, self.headers["Range"]):
            return self.reply(self.server.busy_status, b"", {})
        if "/missing" in path:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if path.startswith("/api/"):
            if path.endswith("/revision/nowhere"):
                return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            info = {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode(), {})
        if "/gated/" in path:
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        name = path.split("/", 5)[5]
        data, status = files[name], 200
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        if wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            data, status = data[first : last + 1], 206
        self.server.requests[name] += self.command == "GET"
        self.server.sent[name] += len(data) * (self.command == "GET")
        return self.reply(status, data, headers)

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {path.name: path.read_bytes() for path in llama.iterdir()}
    server.files |= {"onnx/model.onnx": b"x", "onnx/config.json": b"x", "tf_model.h5": b"x", "pytorch_model.bin": b"x"}
    server.sent, server.requests = Counter(), Counter()
    server.busy = lambda *_: False
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    yield server
    server.shutdown()
    server.server_close()


def test_only_what_is_needed_is_fetched_and_the_source_is_found_again(woq, hub, llama):
    source = woq("quantize", "org/model", "--json").json["source"]
    assert (source["hub_id"], source["commit"]) == ("org/model", COMMIT)
    assert set(hub.sent) == {path.name for path in llama.iterdir()}
    assert woq("eval", "--task", "fidelity", "--limit", 1).code == 0


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin", "old pytorch_model.bin"])
def test_a_dry_run_reads_only_headers_and_gives_the_exact_size(woq, hub, tmp_path, weights):
    model = tiny.build("llama", intermediate_size=16384)
    folder = tiny.save(model, tmp_path / "wide")
    name = weights.split()[-1]
    if name.endswith(".bin"):
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / name, _use_new_zipfile_serialization=weights == name)
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    planned = woq("quantize", "org/model", "--dry-run", "--json").json["file_bytes"]
    assert hub.sent[name] < len(hub.files[name]) / 10
    assert not (tmp_path / "packed.safetensors").exists()
    assert woq("quantize", "org/model").code == 0
    assert (tmp_path / "packed.safetensors").stat().st_size == planned


def test_refusals_say_what_to_do(woq, hub):
    woq("quantize", "org/gated").fails(2, "is gated", "hf auth login")
    woq("quantize", "org/missing").fails(2, "neither a folder here nor a model")
    woq("quantize", "org/model", "--revision", "nowhere").fails(2, "--revision")


@pytest.mark.parametrize(("free", "phrase"), [(1000, "Writing"), (500_000, "Downloading")])
def test_a_lack_of_disk_is_said_before_the_download(woq, hub, monkeypatch, free, phrase):
    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    woq("quantize", "org/model").fails(3, phrase, "Free some space")
    assert hub.sent["model.safetensors"] < len(hub.files["model.safetensors"]) / 4


def test_a_lack_of_memory_is_said_before_the_download(woq, hub, monkeypatch):
    monkeypatch.setattr("woqtool.runtime.hardware.available_memory", lambda: 1000)
    woq("quantize", "org/model").fails(3, "of memory")
    assert hub.sent["model.safetensors"] < len(hub.files["model.safetensors"]) / 4


def test_offline_the_cache_gives_the_same_bytes_and_nothing_connects(woq, hub, tmp_path, monkeypatch):
    woq("quantize", "org/model", "-o", "online")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "verify_request", lambda *_: pytest.fail("connected"))
    assert woq("quantize", "org/model", "-o", "offline").code == 0
    assert (tmp_path / "offline").read_bytes() == (tmp_path / "online").read_bytes()
    woq("quantize", "org/other").fails(3, "HF_HUB_OFFLINE")


def test_with_the_server_down_a_model_and_a_data_set_fail_with_a_way_out(woq, hub, packed):
    hub.shutdown()
    hub.server_close()
    woq("quantize", "org/model").fails(3, "Check the name and the network")
    woq("eval", packed, "--task", "lambada_openai").fails(3, "--data lambada_openai=FILE", "WOQ_DATA_DIR")


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again_and_then_given_up(woq, hub, monkeypatch, status):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    hub.busy_status, asked = status, Counter()
    hub.busy = lambda *_: True
    woq("quantize", "org/model").fails(3, str(status))
    hub.busy = lambda *request: asked.update([request]) or asked[request] <= 2  # each request fails twice
    assert woq("quantize", "org/model").code == 0


def test_an_adapter_on_the_hub_finds_its_base_there_and_again_offline(woq, hub, llama, monkeypatch):
    from tests.sources.test_adapters import fine_tune, lora

    fine_tune(llama, lora())
    tiny.edit_json(Path("adapter/adapter_config.json"), base_model_name_or_path="org/model")
    hub.adapter = {path.name: path.read_bytes() for path in Path("adapter").iterdir()}
    source = woq("quantize", "org/adapter", "--json").json["source"]
    assert (source["hub_id"], source["adapter"]) == ("org/model", {"hub_id": "org/adapter", "commit": COMMIT})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert woq("eval", "--task", "fidelity", "--limit", 1).code == 0
    assert woq("quantize", "adapter", "-o", "local", "--json").json["source"]["adapter"] == {"folder": "adapter"}


def test_a_head_that_is_not_tied_after_all_is_seen_before_the_download(woq, hub):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | {"tie_word_embeddings": True}).encode()
    assert "lm_head" in woq("quantize", "org/model", "--dry-run", "--json").json["layers"]
    assert hub.sent["model.safetensors"] < len(hub.files["model.safetensors"]) / 2


def test_a_gguf_is_found_by_its_tag_and_fetched_only_to_run(woq, hub, wide, ours, monkeypatch):
    data = ours.read_bytes()
    names = ("m-Q4_K_M.gguf", "m-IQ4_K_M.gguf", "mmproj-Q4_K_M.gguf", "m.q8_0.gguf")
    hub.files = dict.fromkeys(names, data) | {".gitattributes": b"x"}
    monkeypatch.setattr("woqtool.storage.gguf.header.READ_BYTES", 1 << 16)
    assert woq("inspect", "hf.co/org/model:q4_k_m", "--json").json["files"] == ["m-Q4_K_M.gguf"]
    assert hub.sent["m-Q4_K_M.gguf"] < len(data) / 2
    woq("inspect", "org/model:Q5_K").fails(2, "no GGUF for Q5_K", "m-Q4_K_M")
    woq("inspect", "org/model").fails(2, "several GGUFs")
    command = (
        "eval",
        "org/model:Q8_0",
        "--source",
        wide,
        "--task",
        "fidelity",
        "--limit",
        1,
        "--engine",
        "torch",
        "--json",
    )
    online = woq(*command).json["results"]
    expected = woqtool.Generator(ours).generate("Hi", max_new_tokens=3).token_ids
    assert woqtool.Generator("org/model:Q4_K_M").generate("Hi", max_new_tokens=3).token_ids == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert woq(*command).json["results"] == online
    assert woqtool.Generator("org/model:Q4_K_M").generate("Hi", max_new_tokens=3).token_ids == expected


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("f16", "m-F16.gguf"),
        ("Q8_0", "m-MTP-Q8_0-tuned.gguf"),
        ("Q5_K_M", "imatrix/Q5_K_M.gguf"),
        ("IQ4_XS", "m_iq4_xs.gguf"),
        ("m-F16.gguf", "m-F16.gguf"),
    ],
)
def test_a_tag_takes_the_file_that_llama_server_takes(woq, hub, ours, tag, expected):
    others = [f"{word}-m-Q4_K_M.gguf" for word in ("dflash", "dspark", "eagle3", "imatrix", "mmproj", "mtp")]
    names = [*others, "imatrix/Q5_K_M.gguf", "m-BF16.gguf", "m-F16.gguf", "m-IQ4_K_M.gguf", "m-MTP-Q8_0-tuned.gguf"]
    hub.files = dict.fromkeys([*names, "m-Q4_K_M.gguf", "m-Q8_0.gguf", "m_iq4_xs.gguf"], ours.read_bytes())
    assert woq("inspect", f"org/model:{tag}", "--json").json["files"] == [expected]


@ggufs.needs_llama_cpp
def test_of_a_whole_and_a_split_copy_the_first_is_taken_and_diagnosed_with_one_download(woq, hub, wide, ours):
    ggufs.llama_cpp("llama-gguf-split", "--split-max-tensors", 12, ours, "m-Q4_K_M")
    parts = {path.name: path.read_bytes() for path in sorted(Path().glob("m-Q4_K_M-*.gguf"))}
    hub.files = parts | {"m-Q4_K_M.gguf": ours.read_bytes()}
    assert woq("inspect", "org/model:m-Q4_K_M.gguf", "--json").json["files"] == ["m-Q4_K_M.gguf"]
    untagged = woq("inspect", "org/model", "--json")
    assert untagged.json["files"] == list(parts) and "the first of them" in untagged.err
    hub.requests.clear()
    assert woq("diagnose", "org/model:Q4_K_M", "--source", wide, "--engine", "torch").code == 0
    assert +hub.requests == dict.fromkeys(parts, 2)  # One request reads the header, and one the file.
