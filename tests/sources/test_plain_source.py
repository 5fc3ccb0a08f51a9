"""Opening a model without torch must change no byte. The oracle is the usual way."""

import subprocess
import sys

import pytest

import woqtool
from tests import families, tiny
from woqtool.locations.locate import locate
from woqtool.pipeline.plan import plan_checkpoint
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.pipeline.write import write_file
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.plain_source import PLAIN_TYPES, PlainSource, open_plain

NAMES = {family: name for name, (family, _, *wrapper) in families.MODELS.items() if not wrapper}


@pytest.mark.parametrize("family", PLAIN_TYPES)
def test_it_writes_the_same_bytes(tmp_path, family):
    folder = tmp_path / "model"
    families.save(NAMES[family], folder) if family in NAMES else tiny.save(family, folder)
    source, skip = open_plain(locate(folder)), ("*.1.*.up_proj",)
    assert isinstance(source, PlainSource)
    write_file(source, plan_checkpoint(source, QuantizeSettings(skip=skip)), tmp_path / "a", RuntimeOptions().resolve())
    assert (tmp_path / "a").read_bytes() == woqtool.quantize(folder, skip=skip).path.read_bytes()


@pytest.mark.parametrize("keys", [{"num_hidden_layers": 1}, {"our_note": 1}])
def test_anything_unusual_is_left_to_transformers(tmp_path, keys):
    tiny.edit_json(tiny.save("llama", tmp_path / "model") / "config.json", **keys)
    assert open_plain(locate(tmp_path / "model")) is None


def test_plain_rounding_imports_no_torch(llama):
    script = "import sys, woqtool; woqtool.quantize(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, llama], check=True)
