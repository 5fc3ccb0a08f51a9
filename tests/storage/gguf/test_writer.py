import json
import math
import shutil

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import woqtool
from tests import oracles, tiny
from tests.engines.native.test_cpu import MODELS, save
from tests.ggufs import llama_cpp, llama_server, needs_llama_cpp, saved_log_probabilities
from woqtool.evaluation.fidelity import default_text
from woqtool.storage.gguf import tokenizer as gguf_tokenizer

TEXT = default_text()[:2500] + " In 1234567 AD:\n\n  it's naïve, 你好 🙂\t<b>x</b>"
WINDOW = 128


def their_tokens(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    return json.loads(llama_cpp("llama-tokenize", "-m", "out.gguf", "-f", "text", "--ids", "--no-escape"))


@pytest.mark.parametrize(
    ("bits", "scheme"), [(2, "asym"), (3, "asym"), (3, "sym"), (4, "asym"), (4, "sym"), (8, "sym")]
)
def test_the_gguf_package_reads_our_values(tmp_path, bits, scheme):
    source = tiny.save("qwen2", tmp_path / "model")
    path = woqtool.quantize(source, bits=bits, scheme=scheme, group_size=64, head_bits=bits).path
    assert woqtool.export(path, "out.gguf", format="gguf").exact
    reader, names = gguf.GGUFReader("out.gguf"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    found = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, expected in oracles.dequantized_model(source, path).state_dict().items():
        np.testing.assert_array_equal(found.pop(names.get_name(name, (".weight", ".bias"))), expected)
    assert not found and reader.fields["tokenizer.chat_template"].contents() == tiny.CHAT_TEMPLATE


FAMILY_CASES = [
    "llama, tied, one KV head, biases",
    "llama 3",
    "linear RoPE",
    "mistral, sliding window",
    "qwen2, YaRN",
    "qwen3",
    "gpt2",
]


@needs_llama_cpp
@pytest.mark.parametrize("name", ["llama", *FAMILY_CASES])
def test_llama_cpp_computes_the_same_perplexity(name, tmp_path):
    """Wide weights make the perplexity depend on every detail, such as the order of Q's and K's rows."""
    source = save(MODELS[name][0], tmp_path / "model", initializer_range=0.15, **MODELS[name][1])
    options = {"head_bits": "none", "skip": "*.0.mlp.c_fc"} if name == "gpt2" else {}
    woqtool.export(path := woqtool.quantize(source, **options).path, "out.gguf", format="gguf")
    tokens = their_tokens(tmp_path)
    assert tokens == tiny.tokenizer().encode(TEXT)
    arguments = ("-m", "out.gguf", "-f", "text", "-c", WINDOW, "-b", WINDOW, "--chunks", 3, "--no-escape", "-t", 1)
    llama_cpp("llama-perplexity", *arguments, "--save-all-logits", "logits")  # its last lines are sometimes lost
    theirs = torch.tensor(saved_log_probabilities("logits", 3, WINDOW, tiny.VOCABULARY))
    ids = torch.tensor(tokens[: 3 * WINDOW]).view(3, WINDOW)  # it scores the second half of each window
    ours = oracles.dequantized_model(source, path)(ids).logits.log_softmax(-1)[:, WINDOW // 2 : -1]
    assert (ours.exp() * (ours - theirs)).sum(-1).mean() < 0.003
    assert math.exp((ours - theirs).gather(2, ids[:, WINDOW // 2 + 1 :, None]).mean()) == pytest.approx(1, rel=0.01)


def trained_tokenizer(kind):
    steps, whole_words = next((key for key, name in gguf_tokenizer.SPLITTERS.items() if name == kind), ((), False))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=whole_words, byte_fallback=not steps))
    splitters = tokenizers.pre_tokenizers
    parts = [splitters.Digits(True)] if "digits" in steps else []
    if steps and "gpt-2" not in steps:
        parts.append(splitters.Split(tokenizers.Regex(steps[0]), "isolated"))
    parts.append(splitters.ByteLevel(False, use_regex="gpt-2" in steps) if steps else splitters.Metaspace())
    backend.pre_tokenizer = splitters.Sequence(parts)
    alphabet = splitters.ByteLevel.alphabet() if steps else []
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, special_tokens=["<s>", "</s>"])
    backend.train_from_iterator([default_text() + " 1234567" * 50], trainer)
    if not steps:  # as SentencePiece models are converted
        described = json.loads(backend.to_str())
        described["model"]["vocab"] |= {f"<0x{byte:02X}>": 700 + byte for byte in range(256)}
        backend = tokenizers.Tokenizer.from_str(json.dumps(described))
        backend.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@needs_llama_cpp
@pytest.mark.parametrize("kind", [*gguf_tokenizer.SPLITTERS.values(), gguf_tokenizer.SENTENCEPIECE])
def test_llama_cpp_gives_the_same_tokens(kind, tmp_path):
    tiny.build("llama", vocab_size=1000).save_pretrained("model")
    (tokenizer := trained_tokenizer(kind)).save_pretrained("model")
    woqtool.export(woqtool.quantize("model").path, "out.gguf", format="gguf")
    assert gguf.GGUFReader("out.gguf").fields["tokenizer.ggml.pre"].contents() == kind
    assert their_tokens(tmp_path) == tokenizer.encode(TEXT)


def test_an_unknown_way_of_splitting_is_refused(woq, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    tiny.edit_json(folder / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    woq("quantize", folder, "--for", "gguf").fails(2, "splitting text")


@needs_llama_cpp
def test_llama_server_writes_our_tokens_in_our_chat_format(llama):
    woqtool.export(path := woqtool.quantize(llama, for_="gguf").path, "out.gguf", format="gguf")
    with llama_server("out.gguf") as post:
        prompt = post("apply-template", messages=[{"role": "user", "content": "Hi"}])["prompt"]
        tokens = post("completion", prompt=prompt, n_predict=1, temperature=0, return_tokens=True)["tokens"]
    assert prompt == "<user>Hi\n<assistant>"
    assert tokens == woqtool.Generator(path).generate("Hi", chat=True, max_new_tokens=1).token_ids
