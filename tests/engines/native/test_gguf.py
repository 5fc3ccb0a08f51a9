"""GGUFs on the native engine. The oracles are transformers on the gguf package's decoded weights, and llama.cpp."""

import functools
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import woqtool
from tests import families, ggufs, oracles, tiny, vocabularies
from tests.engines.native.test_cpu import MODELS, TOKENS, save
from tests.storage.gguf.test_writer import TEXT
from woqtool.base.errors import Lacking, Unsupported
from woqtool.engines import gguf_choice
from woqtool.engines.interface import greedy_tokens
from woqtool.engines.native.gguf_weights import GgufWeights
from woqtool.runtime.options import RuntimeOptions
from woqtool.runtime.panels import GGUF_TYPES
from woqtool.storage.gguf.locate import open_file
from woqtool.storage.gguf.vocabulary import PREFIX, Vocabulary
from woqtool.targets.opening import open_target

PROMPT = ("--prompt", "The river", "--max-new-tokens", 6, "--json")
EXACT = {"engine": "native", "compute": "fp32"}


def logits(path, tokens=TOKENS[:100], **options):
    engine = open_target(path).load(RuntimeOptions(**options))
    return engine.logits(engine.hidden([tokens], [len(tokens)]))


def decoded_llama(folder, path):
    """Returns transformers' model with the gguf package's values, without any of woq's code."""
    model, values = transformers.AutoModelForCausalLM.from_pretrained(folder), ggufs.decoded(path)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    heads = {"q_proj": model.config.num_attention_heads, "k_proj": model.config.num_key_value_heads}
    for name, parameter in model.requires_grad_(False).named_parameters():
        found, count = values[names.get_name(name, (".weight",))], heads.get(name.split(".")[-2])
        parameter.copy_(torch.tensor(ggufs.unpermuted(count)(found) if count else found))
    return model


def assert_greedy_tokens_are_transformers(folder, path):
    model, engine = decoded_llama(folder, path), open_target(path).load(RuntimeOptions(**EXACT))
    written = greedy_tokens(engine, [TOKENS[:20]], 24)[0]
    expected = model(torch.tensor([TOKENS[:20] + written[:-1]])).logits[0]
    assert written == expected[19:].argmax(1).tolist()
    assert oracles.relative_error(logits(path, TOKENS[:20], **EXACT), expected[:20]) < 2e-4


def test_a_fused_matrix_may_mix_types(wide, ours):
    swaps = {"Q6_K": "blk.0.attn_v", "Q3_K": "blk.0.ffn_up", "F16": "blk.1.attn_k", "IQ4_XS": "token_embd"}
    more = {}
    for kind, name in swaps.items():
        tensors = gguf.GGUFReader(woqtool.quantize(wide, f"{kind}.gguf", gguf_type=kind).path).tensors
        more |= {x.name: x for x in tensors if x.name == f"{name}.weight"}
    assert_greedy_tokens_are_transformers(wide, ggufs.rewrite(ours, "mix.gguf", tensors=dict.fromkeys(more), more=more))


@pytest.fixture(scope="module")
def calibrated(wide):
    """The tiny model's F16 file, and its importance matrix."""
    path = woqtool.quantize(wide, wide.parent / "unrounded.gguf", gguf_type="F16", head_bits="none").path
    (text := path.with_suffix(".txt")).write_text(". ".join(tiny.sentences(24)))
    matrix = path.with_suffix(".imatrix.gguf")
    ggufs.llama_cpp("llama-imatrix", "-m", path, "-f", text, "-c", 64, "--chunks", 2, "-t", 1, "-o", matrix)
    return path, matrix


@pytest.mark.peers
@ggufs.needs_llama_cpp
@pytest.mark.parametrize("kind", sorted(GGUF_TYPES))
def test_each_of_llama_quantizes_types_gives_transformers_tokens(wide, calibrated, kind):
    chosen = [word for part in ("attn", "ffn") for word in ("--tensor-type", f"{part}_.*={kind}")]
    ggufs.llama_cpp("llama-quantize", "--imatrix", calibrated[1], *chosen, calibrated[0], "m.gguf", "Q8_0", 1)
    assert ggufs.kinds("m.gguf")["blk.1.ffn_down.weight"] == kind
    assert_greedy_tokens_are_transformers(wide, "m.gguf")


@pytest.mark.parametrize("name", ["llama, tied, one KV head, biases", "llama 3", "qwen2, YaRN", "qwen3", "gpt2"])
def test_the_plain_families_have_transformers_logits(name, tmp_path):
    folder = save(MODELS[name][0], tmp_path / "model", **MODELS[name][1])
    path = woqtool.quantize(folder, gguf_type="F16", head_bits="none").path
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16).float()
    expected = model.requires_grad_(False)(torch.tensor([TOKENS[:100]])).logits[0]
    assert oracles.relative_error(logits(path, **EXACT), expected) < 2e-3  # The file's vectors stay in fp32.


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss"])
def test_blocks_of_experts_and_of_delta_nets_are_read_in_place(name, tmp_path):
    wider = {"linear_num_value_heads": 8} if "qwen" in name else families.PUBLISHED_GPT_OSS
    path = woqtool.quantize(families.save(name, tmp_path / "model", **wider), gguf_type="Q4_1").path
    assert oracles.relative_error(logits(path, **EXACT), logits(path, engine="torch")) < 2e-4


def test_every_command_takes_a_gguf_whole_or_split(woq, wide, ours):
    expected = woq("generate", ours, *PROMPT).json
    assert expected["runtime"]["engine"] == "native"
    Path("parts").mkdir()
    ggufs.rewrite(ours, "parts/m.gguf", split_max_tensors=8)
    for given_as in ("parts", min(Path("parts").iterdir())):
        assert woq("generate", given_as, *PROMPT).json["token_ids"] == expected["token_ids"]
    for engine in ("native", "torch"):
        chat = woqtool.Generator(ours, engine=engine, compute="fp32").generate("Hi", chat=True, max_new_tokens=5)
        prompt = tiny.tokenizer().encode("<user>Hi\n<assistant>")
        scores = decoded_llama(wide, ours)(torch.tensor([prompt + chat.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        assert (chat.token_ids, chat.text) == (scores.argmax(1).tolist(), tiny.tokenizer().decode(chat.token_ids))
    found = woq("bench", "model", ours, "--prompt-tokens", 8, "--new-tokens", 2, "--repeats", 1, "--json").json
    assert found["file_bytes"] == ours.stat().st_size and found["runtime"]["engine"] == "native"
    task = ("--source", wide, "--task", "fidelity", "--limit", 1, "--json")
    native, decoded = (woq("eval", ours, *task, "--compute", "fp32", "--engine", x).json for x in ("native", "torch"))
    assert native["results"]["fidelity"]["kl"] == pytest.approx(decoded["results"]["fidelity"]["kl"], rel=1e-3)


def test_it_needs_no_other_runtime_and_no_slow_import(ours):
    absent = ("torch", "transformers", "llama_cpp", "gguf.vocab", "huggingface_hub")
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); from woqtool.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "chat", ours, "--max-new-tokens=3"], input=b"Hi\n", stdout=-1)
    assert done.returncode == 0 and done.stdout.strip()


def test_sampling_and_stop_tokens_come_from_the_keys(ours):
    assert woqtool.Generator(ours).sampling_defaults["temperature"] == 0
    first = woqtool.Generator(ours).generate("The river", max_new_tokens=1).token_ids[0]
    keys = {"general.sampling.temp": 0.5, "general.sampling.mirostat": 2, PREFIX + "eos_token_id": first}
    model = woqtool.Generator(ggufs.rewrite(ours, "m.gguf", keys))
    usual = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1}  # llama.cpp's
    assert model.sampling_defaults == {"temperature": 0.5, **usual}
    assert model.generate("The river").stop_reason == "stop_token"


def test_a_chat_starts_with_one_bos_if_the_file_adds_it(ours):
    plain = woqtool.Generator(ours)
    keys, template = {PREFIX + "add_bos_token": True}, open_file(ours).keys["tokenizer.chat_template"]
    for number, start in enumerate(["", "{{ bos_token }}"]):
        model = woqtool.Generator(
            ggufs.rewrite(ours, f"{number}.gguf", keys | {"tokenizer.chat_template": start + template})
        )
        for message in ("Hi", "<|endoftext|>"):
            assert model.count_tokens(message, chat=True) == plain.count_tokens(message, chat=True) + 1


def test_what_would_silently_give_other_text_is_refused(woq, ours):
    named = ggufs.rewrite(ours, "a.gguf", {"tokenizer.chat_template": "chatml"})
    woq("generate", named, *PROMPT, "--chat").fails(2, "chatml")
    woq("generate", ggufs.rewrite(ours, "b.gguf", {PREFIX + "merges": None}), *PROMPT, "--engine=native").fails(
        2, "merges"
    )


@pytest.mark.parametrize(
    ("family", "key"), [("gemma 3", "gemma3.attention.sliding_window"), ("gemma 4", "gemma4.final_logit_softcapping")]
)
def test_an_absent_key_for_which_llama_cpp_assumes_something_else_is_named(tmp_path, family, key):
    path = woqtool.quantize(families.save(family, tmp_path / "model"), gguf_type="F16").path
    with pytest.raises(Unsupported, match=r"window|softcapping"):
        GgufWeights(open_file(Path(ggufs.rewrite(path, "m.gguf", {key: None}))))


def with_unknown(ours, lack):
    if lack == "TQ2_0":
        blocks = gguf.quantize(ggufs.decoded(ours)["blk.0.ffn_up.weight"], kind := gguf.GGMLQuantizationType.TQ2_0)
        more = {"blk.0.ffn_up.weight": SimpleNamespace(data=blocks, tensor_type=kind)}
        return ggufs.rewrite(ours, "m.gguf", tensors=dict.fromkeys(more), more=more)
    if lack.startswith("blk"):
        return ggufs.rewrite(ours, "m.gguf", more={lack: gguf.GGUFReader(ours).tensors[1]})
    keys = {"falcon": {PREFIX + "pre": lack}, "mamba": {"general.architecture": lack}}
    return ggufs.rewrite(ours, "m.gguf", keys.get(lack, {lack: 3.0}))


LACKS = ["mamba", "TQ2_0", "falcon", "blk.0.attn_q.scale", "llama.attention.clamp_kqv", "prism.hadamard.version"]


@pytest.mark.parametrize("lack", [*LACKS, PREFIX + "lowers_case"])
def test_whatever_is_unknown_is_named(woq, ours, lack, monkeypatch):
    def absent():
        raise Lacking("no llama.cpp")

    monkeypatch.setattr(gguf_choice, "require_llama_cpp", absent)
    path = with_unknown(ours, lack)
    woq("generate", path, *PROMPT).fails(2, lack, "pip install llama-cpp-python")
    woq("generate", path, *PROMPT, "--engine", "native").fails(2, lack, "--engine llama.cpp")


@ggufs.needs_bindings
def test_llama_cpp_runs_what_is_unknown_with_a_notice(woq, ours):
    result = woq("generate", with_unknown(ours, "TQ2_0"), *PROMPT, "--chat")
    assert result.json["runtime"]["engine"] == "llama.cpp" and "llama.cpp runs" in result.err and "TQ2_0" in result.err


def test_a_sycl_device_is_given_no_block_type(ours):
    with pytest.raises(Unsupported, match="on a SYCL device"):
        GgufWeights(open_file(ours), "sycl")


@ggufs.needs_bindings
def test_a_message_spells_no_special_token_on_llama_cpps_own_tokenizer(ours):
    model = woqtool.Generator(with_unknown(ours, "falcon"))
    plain, spelled = (model.count_tokens(text, chat=True) for text in ("", "<|endoftext|>"))
    assert spelled > plain + 3 and model.count_tokens("<|endoftext|>") == 1


def test_a_file_that_contradicts_itself_is_refused(woq, ours):
    woq("generate", ggufs.rewrite(ours, "a.gguf", {"llama.feed_forward_length": 512}), *PROMPT).fails(2, "is damaged")
    Path("b.gguf").write_bytes(ours.read_bytes()[:-100])
    woq("generate", "b.gguf", *PROMPT).fails(2, "truncated")
    Path("c.gguf").write_bytes(ours.read_bytes()[:-100] + bytes(100))
    woq("generate", "c.gguf", *PROMPT).fails(2, "checksum")


NUMBERS = st.sampled_from([0, 1, 2, 3, 7, 64, 255, 2**16, 2**20, 2**31, 2**32 - 1, 0x7FC00000, 0xBF800000, 0x3F800000])


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_no_damage_to_a_header_gives_another_error(ours, monkeypatch, data):
    """The damage goes to the numbers of keys and of tensors, which random bytes would seldom find."""
    content = bytearray(ours.read_bytes())
    for place in data.draw(st.lists(st.sampled_from(damage_places(ours)), min_size=1, max_size=2)):
        struct.pack_into("<I", content, place, data.draw(NUMBERS))
    Path("m.gguf").write_bytes(content)
    monkeypatch.setenv("WOQ_CACHE_MAX_GB", "0")
    with suppress(woqtool.InputError):
        assert woqtool.Generator("m.gguf", engine="native", threads=1).generate("Hi", max_new_tokens=2).token_ids


@functools.cache
def damage_places(path):
    reader, places = gguf.GGUFReader(path), []
    for field in (*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:6])):
        starts = field.offset + np.cumsum([0, *(part.nbytes for part in field.parts[:8])])
        places += [int(start) for start, part in zip(starts, field.parts, strict=False) if part.itemsize >= 4]
    return places


REAL = "command-r deepseek-coder deepseek-llm gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact starcoder"


@pytest.mark.peers
@pytest.mark.skipif(not vocabularies.SOURCE, reason="needs llama.cpp's source: set LLAMA_CPP_SOURCE")
@pytest.mark.parametrize("name", REAL.split())
def test_a_real_vocabulary_gives_the_ids_of_llama_cpps_test_texts(name):
    keys = {key if key.startswith("general.") else PREFIX + key: x for key, x in vocabularies.keys_of(name).items()}
    tokenizer = Vocabulary(SimpleNamespace(keys=keys, label=name)).rebuilt()
    expected = vocabularies.reference_ids(name)
    assert {text: tokenizer.encode(text, False) for text in expected} == expected
    assert tokenizer.decode(tokenizer.encode(TEXT, False)) == TEXT
