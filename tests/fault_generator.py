"""Seeded faults for a checkpoint, made as a faulty writer would make them: every checksum stays valid."""

import json
from dataclasses import dataclass, replace

import numpy as np
import safetensors.torch
import torch

from tests import faults, oracles
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.safetensors import read_header


@dataclass(frozen=True)
class Injected:
    stage: str
    places: set  # the findings must name one of these, and nothing else
    also: str | None = None  # a stage that may follow from it


def pick(random, items):
    return list(items)[random.integers(len(items))]


def with_codes(change):
    def fault(weight, random):
        codes = weight.codes()
        change(codes, random, 2**weight.grid.bits)
        return replace(weight, packed=oracles.pack(codes, weight.grid.bits))

    return fault


def with_scales(change):
    def fault(weight, random):
        scales = as_torch(weight.scales).clone()
        change(scales, random)
        return replace(weight, scales=scales.view(torch.uint8).numpy().view(weight.scales.dtype))

    return fault


def as_torch(scales):
    dtype = {"float32": torch.float32, "float16": torch.float16}.get(scales.dtype.name, torch.bfloat16)
    return torch.tensor(np.ascontiguousarray(scales).view(np.uint8)).view(dtype)


def one_code(codes, random, count):
    codes.flat[random.integers(codes.size)] ^= 1


def two_rows_swapped(codes, random, count):
    rows = random.choice(len(codes), 2, replace=False)
    codes[rows] = codes[rows[::-1]]


def two_columns_swapped(codes, random, count):
    two_rows_swapped(codes.T, random, count)


def top_code_lost(codes, random, count):
    codes[codes == codes.max()] -= 1


def codes_off_by_one(codes, random, count):
    codes[:] = np.minimum(codes.astype(int) + 1, count - 1)


def zeros_or_codes_off_by_one(weight, random):
    return with_codes(codes_off_by_one)(weight, random) if weight.zeros is None else faults.zeros_off_by_one(weight)


WEIGHT_FAULTS = {
    "zero points off by one": zeros_or_codes_off_by_one,
    "one code changed": with_codes(one_code),
    "two rows swapped": with_codes(two_rows_swapped),
    "two columns swapped": with_codes(two_columns_swapped),
    "the top code lost": with_codes(top_code_lost),
    "scales shifted": with_scales(lambda scales, _: scales.copy_(scales.roll(1))),
    "scales 2% too large": with_scales(lambda scales, _: scales.mul_(1.02)),
    "one scale negated": with_scales(lambda scales, random: scales.view(-1)[random.integers(scales.numel())].neg_()),
    "one row lost": with_scales(lambda scales, random: scales[random.integers(len(scales))].zero_()),
}
KERNEL_FAULTS = ("zero points off by one", "scales 2% too large", "one row lost", "two columns swapped")


def change_config(config, random):
    changes = [{key: 100 * config[key]} for key in ("rms_norm_eps", "layer_norm_epsilon") if key in config]
    changes += [{key: "relu"} for key in ("hidden_act", "activation_function") if key in config]
    if "rope_theta" in config:
        changes.append({"rope_theta": 2 * config["rope_theta"]})
    elif "rope_parameters" in config:
        changes.append({"rope_parameters": config["rope_parameters"] | {"rope_theta": 777.0}})
    return config | pick(random, changes)


def swap_ids(vocabulary, random):
    first, second = random.choice([token for token in vocabulary if token.isalpha()], 2, replace=False)
    return vocabulary | {first: vocabulary[second], second: vocabulary[first]}


def change_tokenizer(tokenizer, random):
    model = tokenizer["model"]
    lost = random.integers(len(model["merges"]))
    changes = [
        {"model": model | {"vocab": swap_ids(model["vocab"], random)}},
        {"model": model | {"merges": model["merges"][:lost] + model["merges"][lost + 1 :]}},
        {"normalizer": {"type": "Lowercase"}},
        {"decoder": None},
    ]
    return tokenizer | pick(random, changes)


def change_template(template, random):
    changes = ["{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}", f"{template} "]
    return pick(random, [*changes, template.replace("add_generation_prompt", "false"), "{% if"])


def other_eos(settings, random):
    return settings | {"eos_token": "a"}


def change_generation(settings, random):
    return settings | pick(random, [{"eos_token_id": 7}, {"repetition_penalty": 1.5}])


# By tensor: a change to its content, and the stage that must find it.
FILE_FAULTS = {
    fmt.FILES + "config.json": (change_config, "config"),
    fmt.RESOLVED + "config.json": (change_config, "config"),
    fmt.FILES + "generation_config.json": (change_generation, "config"),
    fmt.FILES + "tokenizer.json": (change_tokenizer, "tokenizer"),
    fmt.RESOLVED + "tokenizer.json": (change_tokenizer, "tokenizer"),
    fmt.FILES + "tokenizer_config.json": (other_eos, "tokenizer"),
    fmt.FILES + "special_tokens_map.json": (other_eos, "tokenizer"),
    fmt.FILES + "vocab.json": (swap_ids, "tokenizer"),
    fmt.FILES + "merges.txt": (lambda text, _: text.rstrip().rpartition("\n")[0], "tokenizer"),
    fmt.FILES + "chat_template.jinja": (change_template, "template"),
}
TEMPLATE_IN_SETTINGS = "the template in tokenizer_config.json"
FLOAT_CHANGED = "a norm or bias changed"


def kinds(path):
    """Every kind of fault that this checkpoint can have."""
    checkpoint = Checkpoint(path)
    files = [name for name in checkpoint.extents if name.startswith("woq.")]
    assert set(files) <= FILE_FAULTS.keys()
    if "chat_template" in checkpoint.json_file(fmt.FILES + "tokenizer_config.json"):
        files.append(TEMPLATE_IN_SETTINGS)
    return [*WEIGHT_FAULTS, FLOAT_CHANGED, *(f"kernel: {name}" for name in KERNEL_FAULTS), *files]


def inject(kind, path, output, random, monkeypatch):
    """Writes the faulty checkpoint, or for a kernel's fault a sound one."""
    checkpoint, (tensors, metadata) = Checkpoint(path), oracles.read(path)
    layer = pick(random, checkpoint.layers)
    if kind in WEIGHT_FAULTS:
        for suffix, array in fmt.stored_arrays(WEIGHT_FAULTS[kind](checkpoint.weight(layer), random)).items():
            tensors[layer + suffix] = as_torch(array) if suffix == fmt.SCALE else torch.tensor(array)
        injected = Injected("weights", {layer})
    elif kind == FLOAT_CHANGED:
        name = pick(random, checkpoint.used_floats)
        tensors[name].view(-1)[random.integers(tensors[name].numel())] += 0.25
        injected = Injected("weights", {name.removesuffix(".weight")})
    elif kind.startswith("kernel: "):
        packed, fault, seed = checkpoint.weight(layer).packed, WEIGHT_FAULTS[kind[8:]], random.integers(2**32)

        def misread(weight):
            return fault(weight, np.random.default_rng(seed)) if np.array_equal(weight.packed, packed) else weight

        faults.break_kernel(monkeypatch, misread)
        injected = Injected("kernel", {layer})
    else:
        injected = _change_file(kind, tensors, random)
    write(output, tensors, metadata)
    return injected


def _change_file(kind, tensors, random):
    if kind == TEMPLATE_IN_SETTINGS:
        name, stage = fmt.FILES + "tokenizer_config.json", "template"

        def change(settings, random):
            return settings | {"chat_template": change_template(settings["chat_template"], random)}
    else:
        name, (change, stage) = kind, FILE_FAULTS[kind]
    text = tensors[name].numpy().tobytes().decode()
    text = json.dumps(change(json.loads(text), random)) if name.endswith(".json") else change(text, random)
    tensors[name] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    # Another EOS is another stop token too.
    return Injected(stage, {name, name.split(".", 2)[2]}, "config" if change is other_eos else None)


def write(path, tensors, metadata):
    oracles.write(path, tensors, metadata)
    with path.open("rb") as file:
        extents, header = read_header(file, str(path))
    metadata = json.loads(header["woq"])
    metadata[fmt.HEADER_CHECKSUM] = fmt.header_checksum({name: one.spec for name, one in extents.items()}, metadata)
    safetensors.torch.save_file(
        {name: t.contiguous() for name, t in tensors.items()}, path, {"woq": json.dumps(metadata)}
    )


def is_located(injected, findings):
    own = {finding["layer"] for finding in findings if finding["stage"] == injected.stage}
    others = {finding["stage"] for finding in findings} - {injected.stage, injected.also}
    in_a_layer = injected.stage in ("weights", "kernel")
    return not others and (own == injected.places if in_a_layer else bool(own & injected.places))
