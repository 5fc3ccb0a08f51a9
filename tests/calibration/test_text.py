import csv
import json
import logging
import types

import datasets
import huggingface_hub
import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers

from tests import tiny
from woqtool.base.cache import Cache
from woqtool.base.errors import InputError, MachineError
from woqtool.calibration.text import bundled_documents, cut_windows, open_documents
from woqtool.engines.native.cpu import NativeEngine
from woqtool.locations.locate import locate
from woqtool.pipeline import self_text
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.reader import Checkpoint

TEXTS = tiny.sentences(12)


def windows(name, samples=3, length=40, bos=False):
    return cut_windows(open_documents(str(name)), tiny.tokenizer(bos), samples, length, str(name)).tolist()


def test_every_format_gives_the_same_windows(tmp_path, monkeypatch):
    records = [{"text": text} for text in TEXTS]
    lines = [json.dumps(record) for record in records]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    (tmp_path / "é b.JSONL").write_bytes(("\ufeff" + "\r\n\r\n".join(['{"Text": " "}', *lines])).encode())
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    asked = []
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: types.SimpleNamespace(sha="abc"))
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, **k: asked.append((a, k)) or {"test": [], "train": records}
    )
    expected = np.reshape(tiny.tokenizer().encode("<|endoftext|>".join(TEXTS))[:120], (3, 40)).tolist()
    for name in ("a.jsonl", "é b.JSONL", "a.parquet", "owner/name:part"):
        assert windows(name) == expected
    assert asked == [(("owner/name", "part"), {"revision": "abc", "streaming": True})]


def test_plain_text_is_cut_as_it_stands_with_bos_in_each_window(tmp_path):
    (tmp_path / "a.txt").write_bytes(("\ufeff" + "\r\n".join(TEXTS)).encode())
    tokens = tiny.tokenizer().encode("\n".join(TEXTS))
    assert windows("a.txt", bos=True) == [[0, *tokens[start : start + 39]] for start in (0, 39, 78)]


def test_messages_go_through_the_chat_template(tmp_path):
    messages = [{"role": "user", "content": TEXTS[0]}, {"role": "assistant", "content": TEXTS[1]}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    expected = tiny.tokenizer().encode(f"<user>{TEXTS[0]}\n<assistant>{TEXTS[1]}\n")
    assert windows("chat.jsonl", samples=1, length=len(expected)) == [expected]


def test_a_special_token_in_a_message_stays_text(tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"prompt": "a<|endoftext|>", "completion": "<|endoftext|>b"}))
    expected = tiny.tokenizer().encode("<user>a<|endoftext|>\n<assistant><|endoftext|>b\n", split_special_tokens=True)
    assert 0 not in expected and windows("chat.jsonl", samples=1, length=len(expected)) == [expected]


def test_too_little_text_is_all_used_and_counted(tmp_path, caplog):
    (tmp_path / "a.txt").write_text(" ".join(TEXTS[:3]))
    count = len(tiny.tokenizer().encode(" ".join(TEXTS[:3])))
    with caplog.at_level(logging.WARNING, "woqtool"):
        found = np.array(windows("a.txt", samples=50))
    assert count - len(found) < found.size <= count and found.shape[1] <= 40
    assert f"{count} tokens" in caplog.text and "2,000" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.txt", b" \n", "no text"),
        ("a.txt", b'{"text": "a"}\n', "JSON Lines"),
        ("a.txt", "some text".encode("utf-16"), "UTF-8"),
        ("a.jsonl", b'{"body": "a"}', "fields are: body"),
        ("a.jsonl", b'{"messages": ["a"]}', "role and content"),
        ("a.parquet", b"text", "Parquet"),
    ],
)
def test_bad_text(tmp_path, name, content, phrase):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=phrase):
        windows(name)


def test_the_output_is_never_the_text(woq, llama, tmp_path):
    (tmp_path / "a.txt").write_text(TEXTS[0])
    woq("quantize", llama, "--method", "gptq", "--calibration", "a.txt", "-o", "a.txt", "--force").fails(
        2, "calibration"
    )


def sample(folder, samples=8, length=48, seed=0):
    source, settings = SourceModel(locate(folder)), QuantizeSettings(method="gptq", seed=seed)
    bits = self_text.widest_copy(source, settings)
    return self_text.sample_text(source, settings, (samples, length), RuntimeOptions().resolve(), Cache(), bits)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_the_models_own_text_has_the_models_own_distribution(family, tmp_path):
    """Its surprise equals the entropy, which neither greedy, truncated nor random text does."""
    folder = tiny.save(family, tmp_path / "model", initializer_range=0.2)
    tiny.edit_json(folder / "generation_config.json", top_k=2, temperature=0.1, do_sample=True, repetition_penalty=3)
    ids = torch.tensor(sample(folder, samples=16))
    turn = tiny.tokenizer().encode("<user>")
    assert ids.shape == (16, 48) and (ids[::2, 0] == 0).all() and (ids[1::2, : len(turn)] == torch.tensor(turn)).all()
    with torch.no_grad():
        logs = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits.log_softmax(-1)[:, 8:-1]
    assert float(logs.gather(2, ids[:, 9:, None]).mean()) == pytest.approx(
        float((logs.exp() * logs).sum(2).mean()), rel=0.07
    )


def test_three_of_four_plain_windows_open_with_a_bundled_texts_first_words(llama):
    plain = sample(llama, samples=16)[::2, 1:6].tolist()
    texts = [document for document in bundled_documents() if isinstance(document, str)][:6]
    topics = [tiny.tokenizer().encode(text, add_special_tokens=False)[:5] for text in texts]
    assert plain[1:4] + plain[5:] == topics
    assert plain[0] not in topics and plain[4] not in topics


def test_the_models_own_text_is_cached_by_seed(llama, monkeypatch):
    first = sample(llama)
    assert not np.array_equal(sample(llama, seed=1), first)
    monkeypatch.delattr(NativeEngine, "generate")
    np.testing.assert_array_equal(sample(llama), first)


def test_a_narrower_copy_writes_when_eight_bits_do_not_fit(llama, monkeypatch):
    import woqtool

    widths, load = [], self_text.load_checkpoint_engine
    size = woqtool.quantize(llama, bits=8).file_bytes
    monkeypatch.setattr(self_text, "available_memory", lambda: (size - 1000) / self_text.COPY_MEMORY_SHARE)
    monkeypatch.setattr(
        self_text, "load_checkpoint_engine", lambda c, o: widths.append(c.settings["bits"]) or load(c, o)
    )
    sample(llama)
    assert widths == [4] and Checkpoint("packed.safetensors").settings["bits"] == 8
    monkeypatch.setattr(self_text, "available_memory", lambda: 1000)
    with pytest.raises(MachineError, match="--calibration"):
        sample(llama, seed=1)


QUESTION, ANSWER = TEXTS[:2]
TURNS = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
SYSTEM, EXCHANGE = "<system>Be brief\n", f"<user>{QUESTION}\n<assistant>{ANSWER}\n"
RECORDS = [
    ({"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]}, EXCHANGE),
    ({"conversation": TURNS, "system": "Be brief"}, SYSTEM + EXCHANGE),
    ({"messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in TURNS]}, EXCHANGE),
    ({"instruction": QUESTION, "input": "", "output": ANSWER}, EXCHANGE),
    ({"instruction": "Add", "input": "1 2", "output": ANSWER}, f"<user>Add\n\n1 2\n<assistant>{ANSWER}\n"),
    ({"instruction": QUESTION, "output": ANSWER, "history": [[QUESTION, ANSWER]]}, EXCHANGE * 2),
    ({"Prompt": QUESTION, "Completion": ANSWER}, EXCHANGE),
    ({"prompt": TURNS[:1], "completion": TURNS[1:]}, EXCHANGE),
    ({"system_prompt": "Be brief", "question": QUESTION, "response": ANSWER}, SYSTEM + EXCHANGE),
    ({"prompt": QUESTION, "chosen": TURNS, "rejected": TURNS[:1]}, EXCHANGE),
    ({"prompt": QUESTION, "chosen": ANSWER, "rejected": "No"}, EXCHANGE),
    ({"content": QUESTION, "path": "a.py"}, QUESTION),
    ({"text": QUESTION, "conversation": 17, "chat": True}, QUESTION),
    ({"messages": json.dumps(TURNS)}, EXCHANGE),
    ({"messages": repr(TURNS)}, EXCHANGE),
    ({"conversations": TURNS[:1], "chosen": {"from": "gpt", "value": ANSWER}}, EXCHANGE),
    ({"conversations": [QUESTION, ANSWER]}, EXCHANGE),
    ({"conversations": {"from": ["human", "gpt"], "value": [QUESTION, ANSWER]}}, EXCHANGE),
    ({"conversation": [{"input": QUESTION, "output": ANSWER}]}, EXCHANGE),
    ({"system": "Be brief", "user": QUESTION, "assistant": ANSWER}, SYSTEM + EXCHANGE),
    ({"question": QUESTION, "answers": {"text": [ANSWER, "No"], "answer_start": [0, 9]}}, EXCHANGE),
    ({"prompt": TURNS[:1]}, f"<user>{QUESTION}\n"),
]


@pytest.mark.parametrize(("record", "text"), RECORDS)
def test_the_records_of_fine_tuning_go_through_the_chat_template(tmp_path, record, text):
    (tmp_path / "a.json").write_text(json.dumps([record], indent=1))
    (tmp_path / "a.jsonl").write_text(json.dumps(record, indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    expected = tiny.tokenizer().encode(text)
    for name in ("a.json", "a.jsonl", "a.parquet"):
        assert windows(name, samples=1, length=1000) == [expected]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_takes_its_delimiter_from_its_header(tmp_path, delimiter):
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "completion"), ("a, b; c", "d, e, f")])
    assert windows("a.csv", samples=1) == [tiny.tokenizer().encode("<user>a, b; c\n<assistant>d, e, f\n")]


@pytest.mark.parametrize(("first", "told"), [(" ".join(TEXTS), True), (TEXTS[0][:20], False)])
def test_one_document_that_supplies_the_windows_is_told(tmp_path, caplog, first, told):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in [first, *TEXTS]))
    windows("a.jsonl", samples=8)
    assert ("One document" in caplog.text) == told
