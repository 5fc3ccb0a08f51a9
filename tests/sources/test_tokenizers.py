"""The published tokenizer's ids and templates: on both engines, and in every export."""

import base64
import json
import shutil
from importlib import resources
from pathlib import Path

import gguf
import pytest
import sentencepiece
import tokenizers
import transformers

import woqtool
from tests import oracles, tiny
from tests.storage.gguf.test_writer import llama_cpp
from woqtool.evaluation.fidelity import default_text
from woqtool.storage.checkpoint.reader import Checkpoint

TEXTS = [default_text()[:3000], "Steps:\n\n1. Go  on,   12345 times.", " leading\tand trailing ", "naïve 你好 🙂\n\n"]
MISTRAL = resources.files("mistral_common") / "data"


def bare_model(vocabulary, family="llama"):
    tiny.build(family, vocab_size=vocabulary, bos_token_id=1, eos_token_id=2, hidden_size=32).save_pretrained("model")
    return Path("model")


def assert_ids_everywhere(encode, in_gguf=True):
    path = woqtool.quantize("model", for_="gguf").path
    woqtool.export(path, "dense", format="dense")
    consumers = [
        Checkpoint(path).tokenizer(),
        woqtool.load(path).tokenizer,
        transformers.AutoTokenizer.from_pretrained("dense", mistral_format=False),
    ]
    for text in TEXTS:
        assert [consumer.encode(text) for consumer in consumers] == [encode(text)] * 3
    woqtool.export(path, "out.gguf", format="gguf")
    for text in TEXTS if shutil.which("llama-tokenize") else ():
        Path("text").write_text(text, encoding="utf-8")
        assert json.loads(
            llama_cpp("llama-tokenize", "-m", "out.gguf", "-f", "text", "--ids", "--no-escape")
        ) == encode(text)


def with_digits_apart():
    """As SmolLM2's, which names a class that splits otherwise."""
    published = tokenizers.ByteLevelBPETokenizer()
    published.train_from_iterator(
        [default_text() + "a\n\n" * 99, *["\n\n"] * 99], 400, special_tokens=["<|endoftext|>"]
    )
    published = tokenizers.Tokenizer.from_str(published.to_str())
    steps = tokenizers.pre_tokenizers
    published.pre_tokenizer = steps.Sequence([steps.Digits(True), steps.ByteLevel(False)])
    published.save(str(bare_model(400) / "tokenizer.json"))
    Path("model/tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert transformers.AutoTokenizer.from_pretrained("model").encode(TEXTS[1]) != published.encode(TEXTS[1]).ids
    return published


def test_a_class_that_would_rebuild_the_pipeline_does_not():
    published = with_digits_apart()
    assert_ids_everywhere(lambda text: published.encode(text).ids)
    assert gguf.GGUFReader("out.gguf").fields["tokenizer.ggml.pre"].contents() == "smollm"


def test_an_older_checkpoint_with_a_rebuilt_tokenizer_gets_the_published_ids(tmp_path):
    import torch

    published = with_digits_apart()
    tensors, metadata = oracles.read(woqtool.quantize("model").path)
    rebuilt = transformers.AutoTokenizer.from_pretrained("model").backend_tokenizer.to_str().encode()
    tensors["woq.resolved.tokenizer.json"] = torch.frombuffer(bytearray(rebuilt), dtype=torch.uint8)
    older = oracles.write(tmp_path / "older.safetensors", tensors, metadata)
    assert Checkpoint(older).tokenizer().encode(TEXTS[1]) == published.encode(TEXTS[1]).ids
    woqtool.export(older, "out.gguf", format="gguf")
    assert gguf.GGUFReader("out.gguf").fields["tokenizer.ggml.pre"].contents() == "smollm"


def train_sentencepiece(**options):
    with (bare_model(600) / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(default_text().splitlines()), model_writer=file, vocab_size=600, minloglevel=2,
            byte_fallback=True, **options,
        )  # fmt: skip
    return sentencepiece.SentencePieceProcessor("model/tokenizer.model")


AS_LLAMA = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}


@pytest.mark.parametrize(
    "settings", [None, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}]
)
@pytest.mark.parametrize("dummy_prefix", [True, False])
def test_sentencepiece_alone(settings, dummy_prefix):
    published = train_sentencepiece(**AS_LLAMA, split_digits=True, add_dummy_prefix=dummy_prefix)
    if settings:
        Path("model/tokenizer_config.json").write_text(json.dumps(settings))
    assert_ids_everywhere(lambda text: published.encode(text, add_bos=True))


def test_mistrals_own_sentencepiece():
    shutil.copy(MISTRAL / "tokenizer.model.v1", bare_model(32000, "mistral") / "tokenizer.model")
    Path("model/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    published = sentencepiece.SentencePieceProcessor("model/tokenizer.model")
    assert_ids_everywhere(lambda text: published.encode(text, add_bos=True))


def test_a_unigram_model_has_its_ids_in_woq_and_no_gguf(woq):
    published = train_sentencepiece()
    Path("model/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": false}')
    tokenizer = Checkpoint(woqtool.quantize("model").path).tokenizer()
    assert [tokenizer.encode(text) for text in TEXTS[1:]] == [published.encode(text) for text in TEXTS[1:]]
    woq("export", "--format", "gguf", "-o", "out.gguf").fails(2, "not plain BPE")


@pytest.mark.parametrize("beside", ["nothing", "a tokenizer.json with a wrong pattern"])
def test_tekken_gives_the_ids_of_mistral_common(beside):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer
    from transformers.integrations.mistral.tokenizer import MistralConverter

    described = json.loads((MISTRAL / "tekken_240911.json").read_text(encoding="utf-8"))
    described["vocab"] = described["vocab"][:3000]
    described["config"] |= {"num_vocab_tokens": 3000, "default_vocab_size": 4000}
    assert base64.b64decode(described["vocab"][97]["token_bytes"]) == b"a"
    (path := bare_model(4000, "mistral") / "tekken.json").write_text(json.dumps(described))
    if beside != "nothing":
        backend = MistralConverter(str(path)).converted()
        backend.pre_tokenizer[0] = tokenizers.pre_tokenizers.Split(" ", "isolated")
        specials = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **specials).save_pretrained("model")
    own = Tekkenizer.from_file(path)
    assert_ids_everywhere(lambda text: own.encode(text, bos=True, eos=False))


IN_PARTS = (
    "{% for m in messages %}<{{ m.role }}>{% for part in m.content | selectattr('type', 'equalto', 'text') %}"
    "{{ part.text }}{% endfor %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.mark.parametrize("home", ["chat_template.json", "processor_config.json", "tokenizer_config.json"])
@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, IN_PARTS])
def test_a_template_is_kept_wherever_it_is(llama, home, template):
    folder = Path(shutil.copytree(llama, "model"))
    (folder / "chat_template.jinja").unlink()
    settings = json.loads((folder / home).read_text()) if (folder / home).exists() else {}
    (folder / home).write_text(json.dumps(settings | {"chat_template": template}), encoding="utf-8-sig")
    path, expected = woqtool.quantize(folder).path, len(tiny.tokenizer().encode("<user>Hello there\n<assistant>"))
    for engine in ("native", "torch"):
        found = woqtool.Generator(path, engine=engine).generate("Hello there", chat=True, max_new_tokens=1)
        assert found.prompt_tokens == expected
    woqtool.export(path, "dense", format="dense")
    woqtool.export(path, "out.gguf", format="gguf")
    assert transformers.AutoTokenizer.from_pretrained("dense").chat_template == template
    assert gguf.GGUFReader("out.gguf").fields["tokenizer.chat_template"].contents() == template


@pytest.mark.parametrize("as_files", [True, False])
def test_every_named_template_reaches_gguf(llama, as_files):
    templates = {"default": tiny.CHAT_TEMPLATE, "rag": "R", "tool_use": "T"}
    (Path(shutil.copytree(llama, "model")) / "chat_template.jinja").unlink()
    (tokenizer := tiny.tokenizer()).chat_template = templates
    tokenizer.save_pretrained("model", save_jinja_files=as_files)
    woqtool.export(woqtool.quantize("model").path, "out.gguf", format="gguf")
    fields = gguf.GGUFReader("out.gguf").fields
    assert fields["tokenizer.chat_templates"].contents() == ["rag", "tool_use"]
    found = [fields[f"tokenizer.chat_template{end}"].contents() for end in ("", ".rag", ".tool_use")]
    assert found == list(templates.values())


def test_llama_3s_stop_tokens_and_sampling_are_as_the_converter_writes_them():
    folder = bare_model(340)
    ends = ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<own>"]
    (tokenizer := tiny.tokenizer()).add_tokens(ends, special_tokens=True)
    tokenizer.eos_token = "<|eot_id|>"
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids(ends)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=ids[:3], do_sample=True, temperature=0.5, top_p=0.75)
    woqtool.export(woqtool.quantize(folder).path, "out.gguf", format="gguf")
    fields = {name: field.contents() for name, field in gguf.GGUFReader("out.gguf").fields.items()}
    woqtool.export("packed.safetensors", "dense", format="dense")
    theirs = gguf.SpecialVocab("dense").special_token_ids
    assert {name: value for name, value in fields.items() if name.endswith("_token_id")} == {
        f"tokenizer.ggml.{name}_token_id": token for name, token in theirs.items()
    }
    assert (fields["general.sampling.temp"], fields["general.sampling.top_p"]) == (0.5, 0.75)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=ids)
    woqtool.export(woqtool.quantize(folder, force=True).path, "out.gguf", format="gguf", force=True)
    assert gguf.GGUFReader("out.gguf").fields["tokenizer.ggml.eom_token_id"].contents() == ids[3]
