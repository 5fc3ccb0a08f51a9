import pytest
import torch

import woqtool
from tests import oracles, tiny
from woqtool.evaluation.fidelity import default_text


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(default_text(), encoding="utf-8")
    return path


@pytest.fixture
def calibrate(text):
    """woqtool.quantize, on a little text."""

    def run(model, output="packed.safetensors", **options):
        defaults = {"method": "gptq", "bits": 3, "calibration": text, "samples": 16, "seq_len": 64, "head_bits": "none"}
        return woqtool.quantize(model, output, force=True, **defaults | options).path

    return run


@pytest.fixture(scope="session")
def divergence():
    """A checkpoint's KL from its source on the end of the text, which calibration doesn't reach, by transformers."""
    import transformers

    ids = torch.tensor(tiny.tokenizer().encode(default_text())[-512:]).view(8, 64)

    def measure(folder, path, kind=transformers.AutoModelForCausalLM):
        exact = kind.from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            p, q = (
                m(ids, use_cache=False).logits.log_softmax(-1)
                for m in (exact, oracles.dequantized_model(folder, path, kind))
            )
        return float((p.exp() * (p - q)).sum(-1).mean())

    return measure
