"""The format and its rounding, from their description alone: nothing here calls woq."""

import json

import ml_dtypes
import numpy as np
import safetensors
import safetensors.torch
import torch
import transformers

TYPES = {"fp32": np.float32, "bf16": ml_dtypes.bfloat16, "fp16": np.float16}


def pack(codes, bits):
    stream = (codes[..., None].astype(np.uint8) >> np.arange(bits, dtype=np.uint8) & 1).reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("<i4")


def unpack(packed, bits, count):
    stream = np.unpackbits(np.ascontiguousarray(packed).view(np.uint8), axis=1, bitorder="little")
    return stream[:, : count * bits].reshape(len(packed), count, bits) @ (1 << np.arange(bits))


def round_to_nearest(weights, bits, group_size, grid, scale_dtype):
    """Codes, scales and zero points. `grid` is asym, full or restricted."""
    top, half = 2**bits - 1, 2 ** (bits - 1)
    columns = []
    for start in range(0, weights.shape[1], group_size):
        w = weights[:, start : start + group_size].astype(np.float32)
        high, low = np.maximum(w.max(1, keepdims=True), 0), np.minimum(w.min(1, keepdims=True), 0)
        scale = {
            "asym": (high - low) / np.float32(top),
            "full": -np.where(-low >= high, low, high) / np.float32(half),
            "restricted": np.maximum(high, -low) / np.float32(half - 1),
        }[grid].astype(TYPES[scale_dtype])
        s = scale.astype(np.float32)
        zero = np.clip(np.rint(-low / s), 0, top) if grid == "asym" else np.full_like(s, half)
        columns.append((np.clip(np.rint(w / s) + zero, 0, top).astype(np.uint8), scale, zero.astype(np.uint8)))
    return [np.hstack(parts) for parts in zip(*columns, strict=True)]


def values(codes, scales, zeros, group_size):
    group = np.arange(codes.shape[1]) // group_size
    return (codes.astype(np.float64) - zeros[:, group]) * scales.astype(np.float64)[:, group]


def read(path):
    """A checkpoint's tensors and metadata, through the safetensors library."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["woq"])
    return safetensors.torch.load(path.read_bytes()), metadata


def write(path, tensors, metadata):
    """With checksums that match, as a faulty writer would leave them."""
    import xxhash

    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    raw = {name: tensor.reshape(-1).view(torch.uint8).numpy().tobytes() for name, tensor in tensors.items()}
    metadata = metadata | {"checksums": {name: xxhash.xxh3_64_hexdigest(data) for name, data in raw.items()}}
    metadata.pop("header_checksum", None)
    safetensors.torch.save_file(tensors, path, {"woq": json.dumps(metadata)})
    return path


def dequantized(path):
    """Each quantized module's [n, k] values."""
    tensors, metadata = read(path)
    weights = {}
    for name, layer in metadata["layers"].items():
        bits, (n, k) = layer["bits"], tensors[f"{name}.weight_shape"].tolist()
        scales = tensors[f"{name}.weight_scale"].float().numpy()
        if layer["scheme"] == "asym":
            zeros = unpack(tensors[f"{name}.weight_zero_point"].numpy().T, bits, n).T
        else:
            zeros = np.full(scales.shape, 2 ** (bits - 1))
        codes = unpack(tensors[f"{name}.weight_packed"].numpy(), bits, k)
        weights[name] = torch.tensor(values(codes, scales, zeros, layer["group_size"]), dtype=torch.float32)
    return weights


def dequantized_model(folder, path, auto_class=transformers.AutoModelForCausalLM):
    """Stock transformers, with the checkpoint's values in place of the source's."""
    model = auto_class.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)
    for name, weight in dequantized(path).items():
        if name.rpartition(".")[2].isdecimal():  # an expert of a stack
            transposed = model.config.model_type == "gpt_oss"
            model.get_parameter(name.rpartition(".")[0])[int(name.rpartition(".")[2])] = (
                weight.T if transposed else weight
            )
            continue
        module = model.get_submodule(name)
        module.weight.copy_(weight.T if isinstance(module, transformers.Conv1D) else weight)
    return model


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.abs(actual - expected).max() / np.abs(expected).max()
