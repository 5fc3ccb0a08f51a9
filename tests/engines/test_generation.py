import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import woqtool
from tests import families, oracles, tiny
from woqtool.engines.choice import load_checkpoint_engine
from woqtool.engines.interface import Decoding, greedy_tokens
from woqtool.engines.sampling import Sampling
from woqtool.engines.scheduler import Scheduler, Sequence
from woqtool.engines.torch.backend import TorchBackend
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.tokenization.chat import render_chat
from woqtool.tokenization.text_stream import TextStream

PROMPT = "The ferry left at"


def greedy(llama, packed, ids, count):
    model = oracles.dequantized_model(llama, packed)
    return model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, pad_token_id=0)[
        0, len(ids) :
    ].tolist()


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_greedy_tokens_are_transformers_plain_and_in_a_chat(woq, llama, packed, engine):
    arguments = (
        "generate",
        packed,
        "--prompt",
        PROMPT,
        "--max-new-tokens",
        20,
        "--compute",
        "fp32",
        "--engine",
        engine,
    )
    tokenizer = tiny.tokenizer()
    plain = woq(*arguments, "--json")
    assert plain.json["token_ids"] == greedy(llama, packed, tokenizer.encode(PROMPT), 20)
    assert plain.json["text"] == tokenizer.decode(plain.json["token_ids"], skip_special_tokens=True).rstrip("\ufffd")
    assert plain.json["runtime"]["engine"] == engine and "--chat" in plain.err
    streamed = woq(*arguments)
    assert streamed.out == plain.json["text"] + "\n" and "tokens/s" in streamed.err

    chat = woq(*arguments, "--chat", "--system", "Be brief", "--json")
    assert chat.json["token_ids"] == greedy(
        llama, packed, tokenizer.encode(f"<system>Be brief\n<user>{PROMPT}\n<assistant>"), 20
    )
    assert "--chat" not in chat.err


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_stop_token_ends_the_text_and_a_batch_changes_nothing(llama, packed, tmp_path, engine):
    free = woqtool.Generator(packed, compute="fp32").generate(PROMPT, max_new_tokens=12).token_ids
    folder = shutil.copytree(llama, tmp_path / "model")
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[0, free[4]], do_sample=True, repetition_penalty=3.0)
    model = woqtool.Generator(woqtool.quantize(folder).path, compute="fp32", engine=engine)
    prompts = ["A river carries more than water. As it", PROMPT, "For"]
    batch = model.generate_batch(prompts, max_new_tokens=12)
    assert (batch[1].token_ids, batch[1].stop_reason) == (free[: free.index(free[4]) + 1], "stop_token")
    assert [result.token_ids for result in batch] == [model.generate(p, max_new_tokens=12).token_ids for p in prompts]


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_sampling_follows_its_seed(packed, engine):
    model = woqtool.Generator(packed, engine=engine)
    first = model.generate(PROMPT, max_new_tokens=16, temperature=1.0)
    assert model.generate(PROMPT, max_new_tokens=16, temperature=1.0, seed=first.seed).token_ids == first.token_ids
    assert len({model.generate(PROMPT, max_new_tokens=16, temperature=1.0, seed=seed).text for seed in (1, 2)}) == 2


@pytest.mark.parametrize(
    "settings", [(1.0, None, 1.0, 1.0), (0.6, 5, 1.0, 1.5), (1.3, None, 0.7, 1.0), (1.0, 8, 0.8, 1.0)]
)
def test_tokens_are_drawn_with_the_probabilities_that_transformers_gives(settings):
    temperature, top_k, top_p, penalty = settings
    random, seen = np.random.default_rng(0), [1, 2, 3, 4, 5, 6]
    logits = random.normal(size=20).astype(np.float32)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or 20),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    expected = processors(torch.tensor([seen]), torch.tensor(logits)[None]).softmax(-1)[0].numpy()
    drawn = (
        np.bincount([Sampling(*settings).choose(logits.copy(), seen, random) for _ in range(6000)], minlength=20) / 6000
    )
    np.testing.assert_array_equal(drawn > 0, expected > 0)
    np.testing.assert_allclose(drawn, expected, atol=0.02)


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufffd"), max_size=12))
def test_streamed_pieces_are_whole_characters_that_add_up(packed, text):
    tokenizer = Checkpoint(packed).tokenizer()
    assert tokenizer.encode(text) == tiny.tokenizer().encode(text)
    stream = TextStream(tokenizer, tokenizer.encode("naïve 🙂"))
    assert "".join(stream.push(token) for token in tokenizer.encode(text)) == text


def test_the_chat_template_renders_as_in_transformers(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}\n{% for m in messages %}\n  {% if loop.index > 9 %}{% break %}{% endif %}\n"
        "{{ m.role | tojson }}"
        "{%- generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}\n{% endfor %}{{ 'é' | tojson }}"
    )
    ours, theirs = (
        Checkpoint(woqtool.quantize(folder).path).tokenizer(),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    for prompt, start in [(True, "It is"), (False, "It is"), (False, "<"), (False, "end"), (False, "A ")]:
        messages = [{"role": "user", "content": "<b>?"}, {"role": "assistant", "content": start}]
        options = {"tokenize": False, "add_generation_prompt": prompt, "continue_final_message": not prompt}
        assert render_chat(ours, messages, **options) == theirs.apply_chat_template(messages, **options)


def test_a_template_cannot_reach_python(woq, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ cycler.__init__.__globals__.os.mkdir('ran') }}")
    woq("generate", woqtool.quantize(folder).path, "--prompt", "a", "--chat").fails(2, "chat template")
    assert not (tmp_path / "ran").exists()


def test_the_context_bounds_prompt_and_text(woq, packed):
    count = len(tiny.tokenizer().encode(long := "word " * 100))
    woq("generate", packed, "--prompt", long).fails(2, f"{count} tokens", "128")
    result = woq("generate", packed, "--prompt", "a", "--context", 6, "--json")
    assert (len(result.json["token_ids"]), result.json["stop_reason"]) == (6, "context")


@pytest.mark.parametrize(
    "option",
    [("--temperature", "-1"), ("--top-p", "0"), ("--max-new-tokens", "0"), ("--system", "a"), ("--seed", "-1")],
)
def test_bad_options_are_refused_before_loading(woq, option):
    woq("generate", "--prompt", "a", *option).fails(2, option[0])


def test_a_prompt_from_a_windows_file_is_the_same_prompt(woq, packed, monkeypatch):
    expected = woq("generate", packed, "--prompt", "café\nnoir", "--max-new-tokens", 5, "--json").json
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffcafé\r\nnoir\r\n".encode())))
    result = woq("generate", packed, "--prompt", "-", "--max-new-tokens", 5, "--json").json
    assert (result["prompt_tokens"], result["text"]) == (expected["prompt_tokens"], expected["text"])
    woq("generate", packed, "--prompt", "").fails(2, "empty")
    woq("generate", packed, "--prompt", "caf\udce9").fails(2, "UTF-8")


def test_the_native_engine_starts_without_torch(packed):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "woqtool",
        "generate",
        packed,
        "--prompt",
        "a",
        "--chat",
        "--json",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert json.loads(result.stdout)["token_ids"] and not imported & {"torch", "transformers"}


@pytest.mark.parametrize(
    ("before", "text"), [("a", " Hi! 😊\n\nSure"), ("a", " 你好世界 b  c"), ("a", " สวัสดี"), ("a 你好", "\nb")]
)
def test_a_tokenizer_that_falls_back_to_bytes_streams_whole_characters(before, text):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcHi!Sure"]
    tokenizer = transformers.LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])
    prompt, whole = tokenizer.encode(before), tokenizer.encode(before + text)
    stream = TextStream(tokenizer, prompt)
    assert "".join(stream.push(token) for token in whole[len(prompt) :]) == text


def test_a_long_prompt_does_not_cut_its_neighbours_short(packed):
    short, long = woqtool.Generator(packed, context=40).generate_batch(["a", "#" * 38], max_new_tokens=10)
    assert [(len(r.token_ids), r.stop_reason) for r in (short, long)] == [(10, "max_new_tokens"), (3, "context")]


def test_both_engines_leave_out_the_same_generation_settings(woq, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    tiny.edit_json(folder / "generation_config.json", no_repeat_ngram_size=1, top_k=-1, do_sample=True)
    woqtool.quantize(folder)
    native, other = (
        woq("generate", "--prompt", "a", "--compute", "fp32", "--engine", e, "--json") for e in ("native", "torch")
    )
    assert native.json["token_ids"] == other.json["token_ids"] and "no_repeat_ngram_size" in native.err


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_messages_are_a_prompt(packed, engine):
    generator = woqtool.Generator(packed, engine=engine)
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    messages += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on"}]
    text = "<system>Be brief\n<user>Hi\n<assistant>Yes\n<user>Go on\n<assistant>"
    found, expected = generator.generate_batch([messages, text], max_new_tokens=5)
    assert (found.token_ids, found.prompt_tokens) == (expected.token_ids, expected.prompt_tokens)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_text_ends_before_a_stop_string_and_none_of_it_is_streamed(woq, packed, engine):
    generator = woqtool.Generator(packed, engine=engine)
    whole = generator.generate("The", max_new_tokens=30).text
    for start in range(2, 20, 3):
        stop, pieces = whole[start : start + 4], []
        found = generator.generate("The", max_new_tokens=30, stop=["never said", stop], on_text=pieces.append)
        assert found.text == "".join(pieces) == whole.partition(stop)[0]
        assert found.stop_reason == "stop_string" and len(found.token_ids) < 30
    assert generator.generate("The", max_new_tokens=30, stop=whole[-2:] + "never").text == whole
    assert woq("generate", packed, "--prompt", "The", "--stop", stop, "--json").json["text"] == found.text


def test_the_torch_engine_samples_as_the_native_one_and_leaves_torchs_generator_alone(packed):
    native, on_torch = (woqtool.Generator(packed, engine=engine, compute="fp32") for engine in ("native", "torch"))
    state = torch.get_rng_state()
    for options in ({"temperature": 1}, {"temperature": 0.7, "top_k": 9, "top_p": 0.8}):
        expected, found = (
            g.generate_batch(["A", "The sea"], max_new_tokens=9, seed=3, **options) for g in (native, on_torch)
        )
        assert [one.token_ids for one in found] == [one.token_ids for one in expected]
    assert torch.equal(torch.get_rng_state(), state)
    on_torch._engine.model.model.norm.weight[0] = torch.nan
    with pytest.raises(woqtool.InputError, match="NaN"):
        on_torch.generate("A")


def test_longrope_takes_the_long_factors_only_once_the_sequence_is_long(tmp_path):
    path = woqtool.quantize(folder := families.save("phi-4-mini", tmp_path / "model")).path
    oracle, checkpoint = oracles.dequantized_model(folder, path), Checkpoint(path)
    tokens = np.random.default_rng(0).integers(1, tiny.VOCABULARY, 192).tolist()  # The short context is 200.
    for _ in range(16):
        tokens.append(int(oracle(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    native, other = (
        load_checkpoint_engine(checkpoint, RuntimeOptions(compute="fp32", engine=x)) for x in ("native", "torch")
    )
    for backend in (native, TorchBackend(other)):
        scheduler = Scheduler(backend)
        sequence = scheduler.add(Sequence(tokens[:192], sampling=Sampling(), max_new_tokens=16))
        while len(scheduler):
            scheduler.step()
        assert sequence.tokens == tokens
    assert greedy_tokens(other, [tokens[:192]], 16) == [tokens[192:]]


@pytest.mark.parametrize("beams", [1, 3])
def test_a_padded_batch_and_beam_search_write_transformers_tokens(llama, packed, beams):
    engine = load_checkpoint_engine(Checkpoint(packed), RuntimeOptions(compute="fp32", engine="torch"))
    oracle, prompts = oracles.dequantized_model(llama, packed), [[5, 6, 7, 8, 9], [11, 12]]
    options = {"do_sample": False, "num_beams": beams}
    expected = [oracle.generate(torch.tensor([x]), max_new_tokens=5, **options)[0, len(x) :].tolist() for x in prompts]
    assert engine.generate(prompts, Decoding(5, lambda *_: False, options)) == expected


def test_each_beam_ends_by_the_stop_of_its_own_prompt(llama, packed):
    engine = load_checkpoint_engine(Checkpoint(packed), RuntimeOptions(compute="fp32", engine="torch"))
    oracle, prompts = oracles.dequantized_model(llama, packed), [[5, 6, 7, 8, 9], [11, 12]]
    options = {"do_sample": False, "num_beams": 3, "length_penalty": 0.0}

    def search(prompt, stop):
        found = oracle.generate(torch.tensor([prompt]), max_new_tokens=6, eos_token_id=stop, pad_token_id=0, **options)
        return found[0, len(prompt) :].tolist()

    stops = [search(prompt, 0)[place + 1] for place, prompt in enumerate(prompts)]
    found = engine.generate(prompts, Decoding(6, lambda place, new: new[-1] == stops[place], options))
    assert found == list(map(search, prompts, stops)) and max(map(len, found)) < 6


def test_sequences_take_turns_on_a_model_that_keeps_its_own_state(tmp_path):
    sizes = {"num_hidden_layers": 3, "lru_width": 96, "head_dim": 24, "pad_token_id": 0}
    path = woqtool.quantize(tiny.save("recurrent_gemma", tmp_path / "model", **sizes)).path
    engine = load_checkpoint_engine(Checkpoint(path), RuntimeOptions(compute="fp32", engine="torch"))
    scheduler, sampling = Scheduler(TorchBackend(engine)), Sampling(1.0)
    sequences = [
        scheduler.add(Sequence(prompt, sampling=sampling, random=np.random.default_rng(0), max_new_tokens=6))
        for prompt in ([5, 6, 7], [200, 100, 50])
    ]
    while len(scheduler):
        scheduler.step()
    for sequence in sequences:
        random = np.random.default_rng(0)
        logits = engine.logits(engine.hidden([sequence.tokens[:-1]], [6]))  # from one pass, without any cache
        assert sequence.new_tokens == [sampling.choose(row, [], random) for row in logits]
