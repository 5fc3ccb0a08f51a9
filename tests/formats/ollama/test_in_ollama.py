"""Modelfiles in a real Ollama, against transformers."""

import os
import shutil
from pathlib import Path

import pytest
import transformers

from tests import tiny
from tests.formats.ollama.chats import CHATML, CHATS, expected, source
from tests.ollama import needs_ollama, ollama_server
from woqtool.formats.ollama.modelfile import modelfile

pytestmark = [pytest.mark.peers, needs_ollama]

# From llama.cpp's source: one for each family that woq writes, where Ollama takes a template.
FAMILIES = (
    "HuggingFaceTB-SmolLM3-3B",
    "LFM2.5-8B-A1B",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "google-gemma-2-2b-it",
    "ibm-granite-granite-3.3-2B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "microsoft-Phi-3.5-mini-instruct",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "openai-gpt-oss-120b",
)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as running:
        yield running


@pytest.mark.parametrize("name", ["awkward", *FAMILIES])
def test_the_prompt_is_transformers(ollama, ours, name):
    path = Path(os.environ.get("LLAMA_CPP_SOURCE", ""), "models/templates", f"{name}.jinja")
    if name != "awkward" and not path.exists():
        pytest.skip("needs llama.cpp's chat templates: set LLAMA_CPP_SOURCE")
    template = CHATML if name == "awkward" else path.read_text()
    shutil.copy(ours, "a.gguf")
    Path("Modelfile").write_text(modelfile(["a.gguf"], "llama", source(template), {}, []).text)
    ollama.create("Modelfile")
    takes_tools = expected(template, CHATS["tools"][0], **CHATS["tools"][1]) != expected(template, CHATS["tools"][0])
    assert ("tools" in ollama.post("show")["capabilities"]) == takes_tools
    for chat, (messages, fields) in CHATS.items():
        if takes_tools or "tools" not in fields:
            theirs, prompt = expected(template, messages, **fields), ollama.prompt(messages, **fields)
            assert theirs is None or prompt == theirs, chat
    if expected(template, CHATS["system"][0]) is None:
        assert "takes no system message" in ollama.prompt(CHATS["system"][0])["error"]


def test_a_shipped_folder_answers_as_the_source_does(woq, recipe, ollama):
    """The source adds a BOS that its template also writes, and decodes greedily with a penalty."""
    model = tiny.build("llama", hidden_size=256, intermediate_size=256).requires_grad_(False)
    pieces = tiny.tokenizer().batch_decode([[token] for token in range(tiny.VOCABULARY)])
    for token in range(tiny.VOCABULARY):  # Ollama cuts an answer at a byte that isn't UTF-8
        model.lm_head.weight[token] *= pieces[token].isascii()
    folder = tiny.save(model, Path("model"), bos=True)
    (folder / "chat_template.jinja").write_text("{{ bos_token }}Be kind.\n" + tiny.CHAT_TEMPLATE)
    tiny.edit_json(folder / "generation_config.json", repetition_penalty=1.5, _from_model_config=False)
    assert woq("run", recipe(model="./model", variants=[{"gguf_type": "F16", "ship": "out"}])).code == 0
    ollama.create("out/Modelfile")
    messages = [{"role": "user", "content": tiny.sentences(1)[0]}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    answer = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=24)[0, length:]
    reply = ollama.chat(messages, {"num_predict": 24})
    assert reply["prompt_eval_count"] == length
    assert reply["message"]["content"] == tokenizer.decode(answer)
