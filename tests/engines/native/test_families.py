"""One checker for every family. The oracle is transformers, on the decoded weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import woqtool
from tests import families, oracles
from tests.engines.native.test_cpu import LENGTH, TOKENS, native
from woqtool.engines.interface import greedy_tokens
from woqtool.families.decoder import interpret
from woqtool.sources.assets import Assets
from woqtool.sources.structure import Structure
from woqtool.storage.gguf.names import places
from woqtool.storage.gguf.settings import describe

PUBLISHED = json.loads(Path(families.__file__).with_name("published_configs.json").read_text())


@pytest.fixture(scope="module", params=families.MODELS | families.NATIVE_ONLY)
def family(request, tmp_path_factory):
    folder = families.save(request.param, tmp_path_factory.mktemp("family") / "model")
    path = woqtool.quantize(folder, folder.parent / "packed.safetensors").path
    return folder, path, oracles.dequantized_model(folder, path, families.auto_class(request.param))


def test_logits_are_transformers_alone_and_in_a_batch(family):
    _, path, model = family
    engine, sequences = native(path, compute="fp32"), [TOKENS, TOKENS[::-1][:150], [*TOKENS[:150], 7], TOKENS[:150]]
    scored = [LENGTH, 9, 3, 2]
    rows = zip(sequences, scored, strict=True)
    expected = torch.cat([model(torch.tensor([x]), use_cache=False).logits[0, -count:] for x, count in rows])
    assert oracles.relative_error(engine.logits(engine.hidden(sequences, scored)), expected) < 2e-4


def test_the_bits_depend_on_neither_batch_nor_steps_nor_threads(family):
    one, three = (native(family[1], threads=threads) for threads in (1, 3))
    whole = one.hidden([TOKENS], [LENGTH])
    np.testing.assert_array_equal(three.hidden([TOKENS[:11], TOKENS, TOKENS[5:]], [1, 40, 1])[1:-1], whole[-40:])
    cache = three.decoder.new_cache(LENGTH)
    cache.is_long = three.is_long(LENGTH)
    steps = [three.forward([(cache, piece, len(piece))]) for piece in (TOKENS[:2], TOKENS[2:280], *zip(TOKENS[280:]))]
    np.testing.assert_array_equal(np.concatenate(steps), whole)
    assert greedy_tokens(one, [TOKENS[:9]], 4) == greedy_tokens(three, [TOKENS[3:30], TOKENS[:9]], 4)[1:]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_native_and_has_a_gguf(name):
    assets = Assets({"config.json": json.dumps(PUBLISHED[name]).encode()}, name)
    structure, config = Structure(assets), interpret(assets.resolved_config)
    floats = {x: structure.shapes[x] for x in structure.stored_name.values() if x.startswith((config.root, "lm_head"))}
    experts = [site for site in structure.sites.values() if site.expert is not None]
    stacks = {site.weight for site in experts}
    expected = {name: shape for name, shape in floats.items() if name not in stacks}
    assert config.shapes() == expected | {f"{site.name}.weight": (site.n, site.k) for site in experts}
    assert {place.ours for place in places(describe(assets.resolved_config), floats)} == floats.keys()


def test_diagnose_finds_nothing(woq, family):
    result = woq("diagnose", family[1], "--json").json
    assert result["findings"] == [] and result["runtime"]["engine"] == "native"


def test_a_windowed_layer_keeps_only_its_window(tmp_path):
    settings = {"max_position_embeddings": 100_000, "num_hidden_layers": 2}
    folder = families.save("gemma 3", tmp_path / "model", **settings)
    engine = native(path := woqtool.quantize(folder).path, compute="fp32")
    assert engine.decoder.cache_bytes(100_000) == engine.decoder.cache_bytes(400)
    tokens = TOKENS * 4  # three times round the ring
    expected = oracles.dequantized_model(folder, path)(torch.tensor([tokens])).logits[0]
    sequences, scored = [tokens, tokens[:603], tokens[:1199], [*tokens[:1198], 1]], [600, 3, 2, 2]
    found = engine.logits(engine.hidden(sequences, scored))
    assert oracles.relative_error(found[:-1], expected[[*range(600, 1200), 600, 601, 602, 1197, 1198, 1197]]) < 2e-4
    written = greedy_tokens(engine, [tokens[:20]], 700)[0]  # its cache grows on the way
    again = engine.logits(engine.hidden([tokens[:20] + written[:-1]], [len(written)]))
    assert again.argmax(1).tolist() == written
