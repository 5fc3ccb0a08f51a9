"""What a Modelfile says, and what it admits to. test_in_ollama.py runs such files."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.formats.ollama.chats import AWKWARD, CHATML, source
from woqtool.formats.ollama.go import quoted
from woqtool.formats.ollama.modelfile import modelfile


@pytest.fixture(autouse=True)
def fewer_probes(monkeypatch):
    monkeypatch.setattr("woqtool.formats.ollama.template.LONG_CHATS", 65)
    monkeypatch.setattr("woqtool.formats.ollama.tools.LEARNED_LISTS", 40)


def written(template=None, architecture="llama", names=("a.gguf",), added=(), **generation):
    return modelfile(names, architecture, source(template), generation, added)


def parameters(**generation):
    return dict(re.findall(r"^PARAMETER (\w+) (.+)$", written(**generation).text, re.MULTILINE))


def test_every_sampling_setting_is_the_sources_or_else_transformers_default():
    usual = {"top_k": "50", "top_p": "1.0", "min_p": "0.0", "repeat_penalty": "1.0", "stop": '"</s>"'}
    assert parameters(temperature=0.6) == usual | {"temperature": "0"}
    assert parameters(do_sample=True) == usual | {"temperature": "1.0"}
    assert parameters(do_sample=True, temperature=0.6, top_k=0, repetition_penalty=1.2) == usual | {
        "temperature": "0.6",
        "top_k": "0",
        "repeat_penalty": "1.2",
        "repeat_last_n": "131072",
    }


def test_every_stop_is_given_or_named():
    made = written(eos_token_id=[3, 2], stop_strings=["\nUser:"])
    assert re.findall(r'PARAMETER stop "([^"]+)"', made.text) == ["</s>", "<eot>", "\nUser:"]
    assert ['"end"' in note for note in made.differences] == [True]


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"names": ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"]}, "llama-gguf-split --merge a-00001-of-00002"),
        ({"architecture": "qwen3", "repetition_penalty": 1.1}, "repetition penalty"),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, "before the temperature"),
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ({"template": "{{ messages[0].content }}", "architecture": "laguna"}, "renderer of Ollama's own"),
        ({"template": "{{ raise_exception('no') }}"}, "picks its own"),
        ({"template": "{{ messages[0].content | upper }}"}, "could not be translated"),
        ({"template": "{{ messages[-1].content }}", "added": [0]}, "starts with <s>"),
        ({"template": "{{ strftime_now('%A') }}{{ messages[-1].content }}"}, "fixed date"),
        ({"template": "{% for m in messages %}{{ loop.index }}{{ m.content }}{% endfor %}"}, "differs from the source"),
    ],
)
def test_what_ollama_does_otherwise_is_named(settings, phrase):
    made = written(**settings)
    assert any(phrase in note for note in made.differences)
    assert re.findall(r"^FROM \./(.+)$", made.text, re.MULTILINE) == list(settings.get("names", ["a.gguf"]))


def test_a_templates_text_stays_text_and_its_bos_is_left_to_ollama():
    made = written(CHATML, added=[0])
    tools, roles = made.differences
    assert "sorted by name" in tools and "joined into one" in roles
    template = made.text.partition('TEMPLATE """')[2].removesuffix('"""\n')
    assert quoted(AWKWARD)[1:-1] in template
    assert '"""' not in template
    assert "<s>" not in template


def test_gemma_4_gets_the_renderer_and_the_default_system_prompt_that_give_its_prompt():
    turn = "<|turn>user\n{{ messages[0].content }}<turn|>\n<|turn>model\n{{ '' }}"
    assert written("<bos>" + turn, "gemma4").text.endswith("RENDERER gemma4-small\nPARSER gemma4\n")
    tuned = written("<bos><|turn>system\nBe kind.<turn|>\n" + turn + "<|channel>thought\n<channel|>", "gemma4")
    assert tuned.text.endswith('RENDERER gemma4-large\nPARSER gemma4\nSYSTEM "Be kind."\n')
    assert "not that one" in written("Q: " + turn, "gemma4").differences[-1]


@given(st.text(st.sampled_from('"\\\n\r{}') | st.characters(codec="utf-8")))
def test_any_text_makes_a_literal_that_a_modelfile_keeps(text):
    literal = quoted(text)
    assert literal.isprintable() and '"""' not in literal
    assert literal[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape") == text
