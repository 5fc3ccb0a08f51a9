"""What a GGUF's tokens print, where its answers end and how it samples, in woq's files and in the audit."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import transformers
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

import woqtool
from tests import families, ggufs, tiny, vocabularies
from tests.targets.test_gguf import ENGINES, findings
from woqtool.engines.llama_cpp.behaviour import asked, asked_of_keys, worked_out
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.gguf import token_rules
from woqtool.storage.gguf.locate import open_file
from woqtool.storage.gguf.vocabulary import Vocabulary, bytes_of_piece
from woqtool.targets.opening import open_target

KEY = "tokenizer.ggml."
MARKS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|end_turn|>"]
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}<tool_call>{% endif %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def byte_level():
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġt", "he", "Ġthe"]
    model = tokenizers.models.BPE({x: n for n, x in enumerate(pieces)}, [("Ġ", "t"), ("h", "e"), ("Ġt", "he")])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    return backend


def sentencepiece(prefix):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁▁", "▁a", "ab"]
    backend = vocabularies.sentencepiece(pieces, [("▁", "▁"), ("▁", "a"), ("a", "b")], prefix)
    backend.add_special_tokens(pieces[:3])
    return backend


def chat_model(folder, backend=None, marks=MARKS, words=("<tool_call>", "ledger"), template=CHAT, spare=0, **config):
    """Saves a tiny model with two stop tokens, and returns its tokenizer."""
    backend = backend or byte_level()
    backend.add_special_tokens(list(marks))
    backend.add_tokens(list(words))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=MARKS[0], eos_token=MARKS[2], chat_template=template
    )
    sizes = {"vocab_size": len(tokenizer) + spare, "eos_token_id": None, "bos_token_id": None}
    if (family := config.pop("family", "llama")) in families.MODELS:
        families.save(family, folder, **sizes)
    else:
        tiny.build(family, num_hidden_layers=1, **sizes, **config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    generation = {"eos_token_id": tokenizer.convert_tokens_to_ids(MARKS[2:]), "do_sample": True, "temperature": 0.6}
    Path(folder, "generation_config.json").write_text(json.dumps(generation))
    return tokenizer


def write(folder):
    return woqtool.quantize(folder, Path(folder).with_suffix(".gguf"), gguf_type="Q8_0").path


def audit(path, source, engine="torch"):
    return open_target(path).audit(open_target(source).model, RuntimeOptions(engine=engine, threads=1))


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "model"
    return folder, chat_model(folder, spare=2), write(folder)


def changed(key, token, value):
    """Returns a function that gives the keys of a file in which one token has another entry in this list."""

    def keys(file, number_of):
        values = list(file.keys[KEY + key])
        values[number_of(token) if isinstance(token, str) else token] = value
        return {KEY + key: values}

    return keys


def pointed(name, token):
    return lambda _, number_of: {f"{KEY}{name}_token_id": number_of(token)}


def hijacked_row(word):
    user_defined = changed("token_type", -1, int(TokenType.USER_DEFINED))
    return lambda *file: changed("tokens", -1, word)(*file) | user_defined(*file)


TYPES = KEY + "token_type"
FAULTS = {
    "a hidden added word": (changed("token_type", "ledger", 3), TYPES, 'leaves the token "ledger" out'),
    "a hidden tool call": (changed("token_type", "<tool_call>", 3), TYPES, "<tool_call>"),
    "a hidden bracket": (changed("token_type", "<", 3), TYPES, 'leaves the token "<" out'),
    "an unused word": (changed("token_type", "Ġthe", 5), TYPES, "leaves the token"),
    "a printed turn": (changed("token_type", "<|im_start|>", 4), TYPES, "prints the special token"),
    "a word that splits texts": (changed("token_type", "he", 4), TYPES, "splits every text"),
    "a word left as bytes": (changed("token_type", "Ġthe", 4), KEY + "tokens", 'as "Ġthe"'),
    "an added word that is never found": (changed("token_type", "ledger", 1), TYPES, 'source has "a" "ledger"'),
    "a spare row that takes a word": (hijacked_row("ferry"), KEY + "tokens", "ferry"),
    "a spare row that takes a tag": (hijacked_row("<table>"), KEY + "tokens", "<table>"),
    "a lost stop": (lambda *_: {KEY + "eom_token_id": None}, KEY + "eom_token_id", 'goes on after "<|end_turn|>"'),
    "no EOS, so that of GPT-2's kind": (
        lambda *_: {KEY + "eos_token_id": None},
        KEY + "eos_token_id",
        "ends an answer",
    ),
    "a turn's start that stops": (pointed("eot", "<|im_start|>"), KEY + "eot_token_id", "ends an answer"),
    "a tool call that stops": (pointed("fim_sep", "<tool_call>"), KEY + "fim_sep_token_id", "ends an answer"),
    "a word for padding": (pointed("padding", "he"), KEY + "padding_token_id", "ordinary token"),
    "a tool call for BOS": (pointed("bos", "<tool_call>"), KEY + "bos_token_id", "ordinary token"),
    "a word in Ollama's stops": (lambda *_: {KEY + "eos_token_ids": [7]}, KEY + "eos_token_ids", "Ollama"),
    "Phi-3's name": (lambda *_: {"general.name": "Phi3-student"}, "general.name", "won't load it"),
    "another temperature": (lambda *_: {"general.sampling.temp": 5.0}, "general.sampling.temp", "is 5 for every"),
    "no temperature": (lambda *_: {"general.sampling.temp": None}, "general.sampling.temp", "llama.cpp takes 0.8"),
    "Mirostat": (lambda *_: {"general.sampling.mirostat": 2}, "general.sampling.mirostat", "leaves it unset"),
    "a suppressed word": (lambda *_: {KEY + "suppress_tokens": [7]}, KEY + "suppress_tokens", "never written"),
}
ON_LLAMA_CPP = ("a hidden added word", "a printed turn", "a lost stop", "a tool call that stops", "Phi-3's name")


@pytest.mark.parametrize(
    ("fault", "engine"),
    [
        *((fault, "torch") for fault in FAULTS),
        *(pytest.param(fault, "llama.cpp", marks=ggufs.needs_bindings) for fault in ON_LLAMA_CPP),
    ],
)
def test_a_fault_in_behaviour_is_named(chat, fault, engine):
    (folder, tokenizer, path), (keys, key, words) = chat, FAULTS[fault]
    ggufs.rewrite(path, "bad.gguf", keys(open_file(path), tokenizer.convert_tokens_to_ids))
    [finding] = findings("bad.gguf", folder, engine)
    assert finding.layer == key and words in finding.message


def test_an_accepted_fault_does_not_stand_for_a_second_one(chat):
    folder, _, path = chat
    types = list(open_file(path).keys[TYPES])
    ids = set()
    for number in (40, 41):
        types[number] = 3
        ids |= {finding.id for finding in findings(ggufs.rewrite(path, "bad.gguf", {TYPES: types}), folder)}
    assert len(ids) == 2


@pytest.mark.parametrize(
    ("key", "value", "is_whole"),
    [
        ("prism.hadamard.transform", "normalized-sylvester-walsh-hadamard", False),
        ("acme.rotation.version", 2, False),
        (KEY + "novel", True, False),
        ("general.sampling.novel", 0.5, False),
        ("general.quantized_by", "someone", True),
        ("acme.quantize_version", "2", True),
        (KEY + "clean_spaces", False, True),
        ("tokenizer.chat_templates", ["default"], True),
    ],
)
def test_a_key_that_may_change_the_output_leaves_the_audit_not_whole(chat, key, value, is_whole):
    result = audit(ggufs.rewrite(chat[2], "other.gguf", {key: value}), chat[0])
    assert not result.findings and (result.gap is None if is_whole else key in result.gap)


def test_the_verdict_counts_keys_and_says_what_it_could_not_judge(woq, chat):
    folder, _, path = chat
    keys = {"general.sampling.temp": 5.0, "llama.rope.freq_base": 5.0, KEY + "eom_token_id": None, "acme.gain": 2.0}
    result = woq("diagnose", ggufs.rewrite(path, "bad.gguf", keys), "--source", folder, "--engine", "torch")
    assert result.code == 1 and "Faults in 3 keys.\n" in result.out
    assert "not the whole audit" in result.out and "acme.gain" in result.out and "<|endoftext|>" in result.out


def test_a_file_whose_checksum_fails_is_not_scored(woq, chat):
    ggufs.rewrite(chat[2], "bad.gguf", tensors={"blk.0.ffn_up.weight": ggufs.one_row_lost}, keep_record=True)
    arguments = ("--task", "fidelity", "--source", chat[0], "--engine", "torch")
    woq("eval", "bad.gguf", *arguments).fails(2, "damaged", "blk.0.ffn_up.weight")


def test_a_context_past_a_window_that_llama_cpp_ignores_is_a_fault():
    chat_model("model", family="mistral", sliding_window=64)
    [finding] = findings(ggufs.rewrite(write("model"), "bad.gguf", {"llama.context_length": 128}), "model")
    assert finding.layer == "llama.context_length" and "last 64 tokens" in finding.message


def test_the_keys_and_values_of_layers_that_share_a_cache_are_no_fault(tmp_path):
    """Gemma 4 E2B is published with these tensors, so the converter writes them, although nothing reads them."""
    folder = families.save("gemma 4", tmp_path / "model")
    reader = gguf.GGUFReader(path := write(folder))
    copied = [x for x in reader.tensors if x.name.startswith(("blk.2.attn_k", "blk.2.attn_v"))]
    more = {x.name.replace("blk.2", "blk.4"): x for x in copied}
    assert len(more) == 3 and not findings(ggufs.rewrite(path, "theirs.gguf", more=more), folder)
    assert findings(ggufs.rewrite(path, "bad.gguf", more={"blk.4.attn_kv.weight": copied[0]}), folder)


def test_bos_is_no_fault_where_only_the_tokenizers_config_asks_for_it(chat):
    """DeepSeek's distilled models are published with BOS in tokenizer_config.json alone."""
    folder = shutil.copytree(chat[0], Path("model"))
    ggufs.rewrite(chat[2], "theirs.gguf", {KEY + "add_bos_token": True})
    assert [finding.layer for finding in findings("theirs.gguf", folder)] == [KEY + "add_bos_token"]
    tiny.edit_json(folder / "tokenizer_config.json", add_bos_token=True)
    assert not findings("theirs.gguf", folder)


def test_the_file_samples_as_transformers_does(chat):
    keys = {key.removeprefix("general.sampling."): x for key, x in open_file(chat[2]).keys.items() if "sampling" in key}
    assert keys == {"temp": pytest.approx(0.6), "top_k": 50, "top_p": 1, "min_p": 0}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_chat_keeps_its_ids_where_no_space_follows_a_special_token(engine, caplog):
    tokenizer = chat_model("model", sentencepiece("first"))
    path, text = write("model"), "<|im_start|>a b<|im_end|>\na"
    assert open_target(path).tokenizer(RuntimeOptions(engine=engine)).encode(text) == tokenizer.encode(text)
    result = audit(path, "model", engine)
    assert not result.findings and '"Hello"' in caplog.text and any('"Hello"' in x for x in result.notices)
    spaced = ggufs.rewrite(path, "theirs.gguf", {KEY + "add_space_prefix": True})
    assert [finding.layer for finding in findings(spaced, "model", "torch")] == [KEY + "add_space_prefix"]


def test_scores_that_reorder_two_rare_merges_are_a_fault():
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "q", "x", "z", "qx", "xz"]
    tokenizer = chat_model("model", vocabularies.sentencepiece(pieces, [("q", "x"), ("x", "z")], None))
    keys = changed("scores", "xz", 1.0)(open_file(path := write("model")), tokenizer.convert_tokens_to_ids)
    [finding] = findings(ggufs.rewrite(path, "bad.gguf", keys), "model")
    assert finding.layer == KEY + "scores" and "qxz" in finding.message


@pytest.mark.parametrize(
    ("word", "normalizer", "example"),
    [
        (AddedToken("<w>", rstrip=True), None, "<w>\na"),
        (AddedToken("<w>", lstrip=True), None, "a\n<w>"),
        (AddedToken("ww", single_word=True), None, "awwa"),
        ("<w>", tokenizers.normalizers.NFC(), "cafe\u0301"),
    ],
)
def test_what_no_gguf_can_say_is_a_notice_with_a_true_example(caplog, word, normalizer, example):
    (backend := byte_level()).normalizer = normalizer
    tokenizer = chat_model("model", backend, words=[word])
    path = write("model")
    assert Vocabulary(open_file(path)).rebuilt().encode(example) != tokenizer.encode(example)
    result = audit(path, "model")
    assert not result.findings and json.dumps(example) in caplog.text
    assert any(json.dumps(example) in notice for notice in result.notices)


def test_printing_and_stops_are_judged_where_splitting_cannot_be(chat):
    folder = shutil.copytree(chat[0], Path("model"))
    tiny.edit_json(folder / "tokenizer.json", normalizer={"type": "NFKC"})
    file = open_file(chat[2]), chat[1].convert_tokens_to_ids
    faults = pointed("eot", "he")(*file) | changed("token_type", "ledger", 1)(*file)
    sound, bad = (audit(path, folder) for path in (chat[2], ggufs.rewrite(chat[2], "bad.gguf", faults)))
    assert not sound.findings and "way of splitting" in sound.gap
    assert {finding.layer for finding in bad.findings} == {KEY + "eot_token_id", TYPES}


def test_a_source_without_eos_does_not_stop_at_a_comma(chat):
    folder = shutil.copytree(chat[0], Path("model"))
    (folder / "generation_config.json").unlink()
    tiny.edit_json(folder / "tokenizer_config.json", eos_token=None)
    written = Vocabulary(open_file(write(folder)))
    assert {written.tokens[number] for number in written.stop_tokens} == {MARKS[0], MARKS[2]}


def test_added_ends_and_settings_without_a_key_are_notices(caplog):
    backend, marks = byte_level(), [(mark, 259 + place) for place, mark in enumerate(MARKS)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"{MARKS[0]} {MARKS[1]} $A", special_tokens=marks)
    chat_model("model", backend, words=["[MASK]"])
    tiny.edit_json(Path("model/generation_config.json"), stop_strings=["User:"], num_beams=1)
    result = audit(path := write("model"), "model")
    for told in (caplog.text, " ".join(result.notices)):
        assert "<|im_start|>Hello" in told and "stop_strings of ['User:']" in told and "num_beams" not in told
    renamed = ggufs.rewrite(path, "theirs.gguf", {"general.name": "Modern-BERT"})
    assert not result.findings and [finding.layer for finding in findings(renamed, "model")] == ["general.name"]


@ggufs.needs_bindings
@pytest.mark.parametrize(("folder", "strips"), [("phi3-student", False), ("assistant", True)])
def test_the_folders_name_changes_no_token(folder, strips):
    backend = sentencepiece("legacy")
    marks = [AddedToken(mark, rstrip=strips and mark != MARKS[0], normalized=False) for mark in MARKS]
    tokenizer, text = chat_model(folder, backend, marks, ()), "<|im_start|>\n a<|im_end|> b"
    with asked(file := open_file(write(folder))) as real:
        assert real.split([text]) == [tokenizer.encode(text)]
    renamed = ggufs.rewrite(file.label, "theirs.gguf", {"general.name": "Llama" if strips else "Phi-3"})
    assert [finding.layer for finding in findings(renamed, folder)] == ["general.name"]


@ggufs.needs_bindings
def test_gemmas_spaces_and_the_marks_of_its_tool_calls_are_printed():
    marks, words = [*MARKS, "<|tool_call>", '<|"|>'], [AddedToken(x, normalized=False) for x in ("▁▁", "<unused0>")]
    tokenizer = chat_model("model", sentencepiece(None), marks, words, family="gemma 4, experts")
    file = open_file(write("model"))
    tokens = tokenizer.encode('<|im_start|><|tool_call><|"|>\n    a<unused0>')
    with asked(file) as real:
        assert b"".join(real.printed[token] for token in tokens) == b'<|tool_call><|"|>\n    a'
    assert file.keys[KEY + "model"] == "gemma4" and not findings(file.label, "model")
    hidden = changed("token_type", '<|"|>', 3)(file, tokenizer.convert_tokens_to_ids)
    found = findings(ggufs.rewrite(file.label, "old.gguf", hidden | {KEY + "model": "llama"}), "model")
    assert {finding.layer for finding in found} == {TYPES, KEY + "model", KEY + "add_bos_token"}


def test_tokens_beyond_the_embedding_are_refused_or_named(woq, caplog):
    chat_model("needed", spare=-3)
    woq("quantize", "needed", "--gguf-type", "Q8_0").fails(2, "<|end_turn|>, <tool_call>", "resize_token_embeddings")
    chat_model("unneeded", spare=-1)
    assert not findings(write("unneeded"), "unneeded") and "no row for the tokens ledger" in caplog.text


@ggufs.needs_bindings
@pytest.mark.parametrize("left_out", [(), ("<|return|>", "<|flush|>", "<|tool_response>")])
def test_the_rules_that_woq_assumes_are_llama_cpps(left_out):
    infill = [texts.split()[len(left_out) > 0 and -1] for texts in token_rules.INFILL_TOKENS.values()]
    known = [x for x in (*token_rules.STOPS, *token_rules.ALWAYS_PRINTED, *infill) if x not in left_out]
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "he", "<|other|>", *known]
    types = [1] * 257 + np.random.default_rng(len(left_out)).choice([3, 4], len(known) + 1).tolist()
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": types, "merges": ["h e"]}
    holder = type("Keys", (), {"keys": {KEY + key: value for key, value in keys.items()}, "label": "keys"})
    modelled = worked_out(Vocabulary(holder))
    with asked_of_keys(holder.keys) as real:
        assert (modelled.printed, modelled.stops) == (real.printed, real.stops)


@given(st.text())
def test_a_byte_level_token_stands_for_its_bytes(text):
    pieces = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(text)
    assert b"".join(bytes_of_piece(piece, True) for piece, _ in pieces) == text.encode()
