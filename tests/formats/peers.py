"""Run by test_peers.py in the peers' own environment: `peers.py MODEL FOLDER`.

It quantizes MODEL into FOLDER/theirs-*, and reads FOLDER/ours-* with auto-round's GPTQ layer. Beside each it saves
the values that the peer itself finds there.
"""

import json
import sys
from pathlib import Path

import auto_round
import datasets
import llmcompressor.modifiers.gptq
import safetensors.torch
import torch
import transformers
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

source, folder = sys.argv[1], Path(sys.argv[2])
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
windows = torch.randint(len(tokenizer), (8, 64), generator=torch.Generator().manual_seed(0))


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def read_gptq(path, layer_class):
    config = json.loads((path / "config.json").read_text())["quantization_config"]
    tensors = {k: v for file in path.glob("model*.safetensors") for k, v in safetensors.torch.load_file(file).items()}
    values = {}
    for name in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
        words, n = tensors[f"{name}.qweight"].shape
        k = words * 32 // config["bits"]
        layer = layer_class(config["bits"], config["group_size"], k, n, False)
        groups = torch.arange(k) // config["group_size"]  # its own use of g_idx fails where n > k
        assert torch.equal(tensors.get(f"{name}.g_idx", groups).long(), groups)
        layer.load_state_dict({leaf: tensors[f"{name}.{leaf}"] for leaf in layer.state_dict()})
        values[name] = layer.float()(torch.eye(k)).T
    torch.save(values, f"{path}.pt")


for bits, symmetric in ((4, True), (3, False)):
    weights = {"num_bits": bits, "symmetric": symmetric, "strategy": "group", "group_size": 32, "actorder": "weight"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    recipe = llmcompressor.modifiers.gptq.GPTQModifier(config_groups=groups, ignore=["lm_head"])
    data, path = datasets.Dataset.from_dict({"input_ids": windows.tolist()}), folder / f"theirs-llmc{bits}"
    llmcompressor.oneshot(model=load(source), dataset=data, recipe=recipe, num_calibration_samples=8, output_dir=path)
    (model := load(path))(windows[:1])
    torch.save({name: m.weight.detach() for name, m in model.named_modules() if name.endswith("_proj")}, f"{path}.pt")

for format_name, bits, symmetric in (("auto_gptq", 4, True), ("auto_round", 2, False), ("auto_awq", 4, False)):
    options = {
        "dataset": list(windows.split(1)),
        "nsamples": 8,
        "seqlen": 64,
        "batch_size": 2,
        "iters": 10,
        "amp": False,
        "enable_torch_compile": False,
    }
    rounder = auto_round.AutoRound(load(source), tokenizer, bits=bits, sym=symmetric, group_size=32, **options)
    model, _ = rounder.quantize()
    values = {name: m.weight.detach().float().clone() for name, m in model.named_modules() if name.endswith("_proj")}
    rounder.save_quantized(str(folder / format_name), format=format_name)
    path = next((folder / format_name).rglob("config.json")).parent.rename(folder / f"theirs-{format_name}")
    if format_name == "auto_awq":  # it has no layer for that on a CPU, so these are the values that it packed
        torch.save(values, f"{path}.pt")
    else:
        packing = json.loads((path / "config.json").read_text())["quantization_config"].get("packing_format", "gptq")
        read_gptq(path, (qlinear_torch_zp if "gptq" in packing else qlinear_torch).QuantLinear)

for path in [path for path in folder.glob("ours-*") if path.is_dir()]:
    read_gptq(path, qlinear_torch_zp.QuantLinear)
