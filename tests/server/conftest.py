import pytest

import woqtool
from tests import tiny
from tests.server.running import serving

# It has tools and reasoning, as Qwen's has.
TEMPLATE = (
    "{% for tool in tools or [] %}<tool>{{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CHATML = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
IM_END, TOOL_CALL, ACCENTED = (tiny.VOCABULARY + place for place in (1, 2, 4))


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folder = tiny.save("llama", tmp_path_factory.mktemp("served") / "chatty", max_position_embeddings=1024)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def checkpoint(source):
    return woqtool.quantize(source, source.parent / "chatty.safetensors").path


@pytest.fixture(scope="session")
def marked_checkpoint(tmp_path_factory):
    """A model whose tokenizer has the marks of its template, as a real one has."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "Gr\u00f6\u00dfe"])
    tokenizer.chat_template = CHATML
    folder = tmp_path_factory.mktemp("served") / "marked"
    tiny.build("llama", vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return woqtool.quantize(folder, folder.with_suffix(".safetensors")).path


@pytest.fixture(scope="session")
def marked(marked_checkpoint):
    with serving(marked_checkpoint) as running:
        yield running


@pytest.fixture(scope="module")
def server(checkpoint):
    with serving(checkpoint) as running:
        yield running
