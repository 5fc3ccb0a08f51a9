"""A model that is laid out as Llama is opens without torch. The oracle is transformers, with torch, in this process."""

import subprocess
import sys

import pytest

from tests import families, tiny
from woqtool.families.table import FAMILIES
from woqtool.locations.locate import locate
from woqtool.sources import resolver
from woqtool.sources.assets import Assets
from woqtool.sources.source import SourceModel
from woqtool.sources.structure import LlamaStructure, Structure, has_llama_layout

NAMES = {family: name for name, (family, _, *wrapper) in families.MODELS.items() if not wrapper}
CASES = [(family, {}) for family in FAMILIES if has_llama_layout({"model_type": family})]
CASES += [("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True})]


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_the_row_and_the_child_give_what_transformers_gives(tmp_path, family, changes):
    folder = tmp_path / "model"
    families.save(NAMES[family], folder) if family in NAMES else tiny.save(family, folder, **changes)
    source = SourceModel(locate(folder))
    found, expected = source.structure, Structure(Assets(source.assets.files, source.label))
    assert isinstance(found, LlamaStructure)
    for name in ("shapes", "stored_name", "sites"):
        assert list(getattr(found, name).items()) == list(getattr(expected, name).items())
    assert (found.parameters, found.routers) == (expected.parameters, expected.routers)
    assert found.unquantizable() == expected.unquantizable()
    assert found.rename(source.weight_files.tensors) == expected.rename(source.weight_files.tensors)
    assert source.assets.embedded() == expected.assets.embedded()
    assert source.assets.class_name == expected.assets.class_name
    assert not {"config", "_tokenizer"} & vars(source.assets).keys()  # Nothing was loaded in this process.


def test_a_config_with_an_unknown_key_is_left_to_transformers(tmp_path):
    tiny.edit_json(tiny.save("llama", tmp_path / "model") / "config.json", our_note=1)
    source = SourceModel(locate(tmp_path / "model"))
    assert type(source.structure) is Structure
    assert "our_note" not in source.assets.resolved_config


def test_a_child_that_fails_is_done_without_and_then_replaced(llama, monkeypatch):
    expected = SourceModel(locate(llama)).assets.embedded()
    source = SourceModel(locate(llama))
    resolver._child().kill()
    resolver._child().wait()
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONHOME", "nowhere")  # Python can't start with this.
        assert source.assets.embedded() == SourceModel(locate(llama)).assets.embedded() == expected
    assert isinstance(SourceModel(locate(llama)).structure, LlamaStructure)


def test_plain_rounding_imports_no_torch(llama):
    script = "import sys, woqtool; woqtool.quantize(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, llama], check=True)
