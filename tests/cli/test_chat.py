import io
import shutil

import pytest

import woqtool
from tests import templates, tiny
from woqtool.cli import chat as command
from woqtool.engines.native.cpu import NativeEngine


@pytest.fixture
def chat(woq, packed, monkeypatch):
    def say(typed, *options, path=packed):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        return woq("chat", path, "--max-new-tokens=5", *options)

    return say


def answer(path, *turns, **options):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return woqtool.Generator(path).generate(messages, max_new_tokens=5, **options).text


def test_it_keeps_the_history_until_it_is_cleared(chat, packed, monkeypatch):
    monkeypatch.setattr(command, "show_written", (written := []).append)
    assert chat("\ufeffHi\r\n\r\nand\\\r\nso\r\n/clear\r\nHi\r\n/exit\r\nno").code == 0
    first = answer(packed, "Hi")
    assert "".join(written) == first + answer(packed, "Hi", first, "and\nso") + first


def test_ctrl_c_stops_only_the_answer(chat, packed, monkeypatch):
    written = []

    def interrupt_once(text):
        written.append(text)
        if len(written) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(command, "show_written", interrupt_once)
    assert chat("Hi\nGo on\n").code == 0
    assert "".join(written[1:]) == answer(packed, "Hi", written[0], "Go on")


def test_it_samples_as_the_model_says(chat, llama, tmp_path, monkeypatch):
    settings = {"temperature": 1.7, "top_k": 9, "repetition_penalty": 1.3}
    tiny.edit_json(shutil.copytree(llama, tmp_path / "model") / "generation_config.json", do_sample=True, **settings)
    path = woqtool.quantize("model").path
    monkeypatch.setattr(command, "show_written", (written := []).append)
    chat("Hi\n", "--seed=3", path=path)
    assert "".join(written) == answer(path, "Hi", seed=3, **settings) != answer(path, "Hi")


def test_a_full_context_forgets_the_oldest_turns(chat):
    result = chat("Tell me more about it\n" * 8)
    assert (result.code, "forgotten" in result.err) == (0, True)
    chat("word " * 200).fails(2, "context")


def test_channels_are_printed_as_a_thought_and_an_answer(chat, tmp_path, monkeypatch):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<|{name}|>" for name in ("start", "end", "channel", "message")], special_tokens=True)
    tokenizer.chat_template = templates.published("openai-gpt-oss-120b")
    tiny.build("llama", vocab_size=len(tokenizer), max_position_embeddings=1024).save_pretrained("model")
    tokenizer.save_pretrained("model")
    said = "<|channel|>analysis<|message|>Greet.<|end|><|start|>assistant<|channel|>final<|message|>Hello!"
    script, prompts = [*tokenizer.encode(said), tokenizer.eos_token_id], []

    def recite(_, batch, decoding):
        prompts.append(tokenizer.decode(batch[0]))
        return [next(script[:count] for count in range(1, len(script) + 1) if decoding.done(0, script[:count]))]

    monkeypatch.setattr(NativeEngine, "generate", recite)
    assert chat("Hi\nBye\n", path=woqtool.quantize("model").path).out == "<think>Greet.</think>\n\nHello!\n" * 2
    assert "Hi<|end|><|start|>assistant<|channel|>final<|message|>Hello!<|end|>" in prompts[1]
