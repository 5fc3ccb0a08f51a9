"""The writer on real vocabularies and templates. The oracles are llama.cpp's converter, the ids that come with its
test texts, and llama-server."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

import woqtool
from tests import ggufs, vocabularies
from woqtool.audit.gguf import probes as gguf_probes
from woqtool.audit.gguf.tokenizer import audit_vocabulary
from woqtool.engines.llama_cpp.behaviour import asked, worked_out
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.gguf.locate import open_file
from woqtool.storage.gguf.metadata import Description
from woqtool.storage.gguf.vocabulary import Vocabulary
from woqtool.targets.opening import open_target

pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(not vocabularies.SOURCE, reason="needs llama.cpp's source: set LLAMA_CPP_SOURCE"),
    ggufs.needs_bindings,
]
# What the audit rightly finds in the converter's files. It leaves a space after each of Mistral's marks, it takes
# Phi-3's rules from the folder's name, and it loses a stop token of Phi-3's. It guesses the pre-tokenizer from the ids
# of one text, which tell neither that SmolLM3 takes whole words nor Qwen3.5's pattern on Qwen2's tokens.
CONVERTERS_FAULTS = {
    "Mistral": {"tokenizer.ggml.add_space_prefix"},
    "Phi-3": {"general.name", "tokenizer.ggml.eom_token_id"},
    "SmolLM3": {"tokenizer.ggml.pre"},
    "Qwen3.5": {"tokenizer.ggml.pre"},
}


@pytest.fixture(scope="module", params=vocabularies.PUBLISHED)
def made(request, tmp_path_factory):
    """Returns the family's name, its source model, woq's GGUF and the converter's GGUF."""
    vocabularies.save(request.param, folder := tmp_path_factory.mktemp("published") / "model")
    converter = Path(vocabularies.__file__).with_name("convert.py")
    subprocess.run([sys.executable, converter, vocabularies.SOURCE, folder], check=True)
    ours = woqtool.quantize(folder, folder.with_suffix(".gguf"), gguf_type="Q8_0").path
    return request.param, open_target(folder).model, open_file(ours), open_file(folder.with_suffix(".theirs"))


def test_it_has_the_converters_tokens_and_types(made):
    ours, theirs = map(Vocabulary, made[2:])
    assert (ours.model, ours.adds_bos) == (theirs.model, theirs.adds_bos)
    assert ours.splitter == theirs.splitter or "tokenizer.ggml.pre" in CONVERTERS_FAULTS[made[0]]
    assert ours.tokens == theirs.tokens and ours.applied_types == theirs.applied_types and ours.merges == theirs.merges


def test_llama_cpp_splits_prints_and_stops_as_the_source_does(made):
    name, source, file, _ = made
    row, tokenizer = vocabularies.PUBLISHED[name], source.assets.tokenizer
    expected = vocabularies.reference_ids(row.reference) if row.reference else {}
    chats = [*gguf_probes.plain_chats(tokenizer), *gguf_probes.tool_chats(tokenizer)]
    assert bool(chats) == bool(row.template)
    expected |= {chat: tokenizer.encode(chat, add_special_tokens=False) for chat in chats}
    code = tokenizer.encode("def f(x):\n    if x:\n\t\treturn 'Größe 🙂'\n", add_special_tokens=False)
    with asked(file) as real:
        assert real.split(list(expected)) == list(expected.values())
        assert b"".join(real.printed[token] for token in code).decode().strip() == tokenizer.decode(code).strip()
        assert real.stops >= set(tokenizer.convert_tokens_to_ids(row.stops))
        modelled = worked_out(Vocabulary(file))
        assert modelled.printed == real.printed and modelled.stops == real.stops
        assert modelled.split(list(expected)) == list(expected.values())


def test_the_audit_finds_nothing_in_our_file_and_only_true_faults_in_the_converters(made):
    name, source, ours, theirs = made
    audit = open_target(ours.label).audit(source, RuntimeOptions(threads=1))
    assert (audit.findings, audit.gap) == ([], None)
    described = Description.of_files(name, source.assets.embedded())
    expected = described.vocabulary(theirs.architecture, source.assets.text_config.vocab_size)
    audit = audit_vocabulary(theirs, Vocabulary(theirs), expected, source.assets, True)
    assert ({finding.layer for finding in audit.findings}, audit.gap) == (CONVERTERS_FAULTS.get(name, set()), None)


@ggufs.needs_llama_cpp
def test_llama_server_gives_a_chat_the_sources_ids(made):
    name, source, file, _ = made
    if not vocabularies.PUBLISHED[name].template:
        pytest.skip("it has no chat template")
    messages = [
        {"role": role, "content": text} for role, text in (("user", "Hi."), ("assistant", "Yes?"), ("user", "Go"))
    ]
    with ggufs.llama_server(file.label) as post:
        prompt = post("apply-template", messages=messages)["prompt"]
        found = post("tokenize", content=prompt, add_special=True)["tokens"]
    # llama-server turns thinking on, and gives a template today's date.
    variables = {"enable_thinking": True, "date_string": time.strftime("%d %b %Y")}
    chat = source.assets.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)
    assert found == chat["input_ids"]
