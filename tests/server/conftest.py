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


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folder = tiny.save("llama", tmp_path_factory.mktemp("served") / "chatty", max_position_embeddings=1024)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def checkpoint(source):
    return woqtool.quantize(source, source.parent / "chatty.safetensors").path


@pytest.fixture(scope="module")
def server(checkpoint):
    with serving(checkpoint) as running:
        yield running
