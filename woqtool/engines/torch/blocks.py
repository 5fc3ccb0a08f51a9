"""Runs a transformers model one decoder block at a time, on windows of one length."""

from collections import UserDict
from collections.abc import Collection, Mapping, MutableMapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from woqtool.base.errors import InputError
from woqtool.base.overrides import overridden

ID_SCALE = 2.0**-60  # A power of two keeps a token id exact, and this one is too small to change a state's norm.


class _Reached(Exception):
    """Ends a forward pass at a module, and carries that module's arguments."""


def find_blocks(model: Any, linears: Collection[str], probes: Tensor) -> "Chain | Whole":
    """Returns a Chain or a Relay if one reproduces the model's logits on the token ids `probes`, or else a Whole.

    All three run the model block by block, at a batch size of 1: logits(run(last, ... run(0, embed(ids)))) is its
    output, [tokens, vocabulary]. `logits` also takes a slice of the tokens. `prefixes` has each block's name prefix.
    """
    lists = [name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    if lists:
        stack = max(lists, key=lambda name: sum(linear.startswith(f"{name}.") for linear in linears))
        for kind in (Chain, Relay):
            with suppress(_NotAChain, TypeError, LookupError, AttributeError):
                return kind(model, stack, probes)
    return Whole(model, probes)


def main_output(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def answering(module: nn.Module, value: Tensor, extras: int | None) -> AbstractContextManager[None]:
    """Makes the module return `value` without running: alone if `extras` is None, or else with `extras` Nones."""
    output = value if extras is None else (value, *[None] * extras)
    return overridden(module, "forward", lambda *_, **__: output)


def extra_outputs(output: Any) -> int | None:
    return len(output) - 1 if isinstance(output, tuple | list) else None


class _NotAChain(Exception):
    pass


@dataclass
class _Call:
    """A block's arguments after the hidden state: masks and positions."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    extras: int | None = None

    @property
    def shared(self) -> MutableMapping[str, tuple[Tensor, ...]]:
        """The dict in which blocks leave keys and values, each [1, heads, tokens, size], for later blocks."""
        return next((value for value in self.kwargs.values() if isinstance(value, UserDict)), {})


class Chain:
    """Blocks that are called once each, and hand on nothing but the hidden state."""

    def __init__(self, model: Any, stack: str, probes: Tensor) -> None:
        self._model = model
        self._blocks = list(model.get_submodule(stack))
        self.prefixes = [f"{stack}.{index}." for index in range(len(self._blocks))]
        self._calls, _, _ = self._record(probes[:1])
        others, hidden, logits = self._record(probes[1:])
        found = self.logits(self._last_state(probes[1:], others, hidden)[:, -len(logits) :])
        if not torch.allclose(found, logits, rtol=1e-3, atol=1e-3, equal_nan=True):
            raise _NotAChain

    def embed(self, ids: Tensor) -> Tensor:
        return _call_of(self._blocks[0], self._model, ids)[0]

    def run(self, index: int, hidden: Tensor) -> Tensor:
        call = self._calls[index]
        return main_output(self._blocks[index](hidden.clone(), *call.args, **call.kwargs))

    def logits(self, hidden: Tensor) -> Tensor:
        with self._skipping(len(self._blocks), hidden):
            ids = torch.zeros(hidden.shape[:2], dtype=torch.long, device=hidden.device)
            return forward(self._model, ids).flatten(0, 1)

    def _skipping(self, count: int, hidden: Tensor) -> ExitStack:
        patches = ExitStack()
        for block, call in zip(self._blocks[:count], self._calls, strict=False):
            patches.enter_context(answering(block, hidden, call.extras))
        return patches

    def _last_state(self, ids: Tensor, calls: list[_Call], hidden: Tensor) -> Tensor:
        """Returns the last block's state for the second probe, given the calls and the state recorded on it."""
        if not all(map(_same_arguments, self._calls, calls)):
            raise _NotAChain
        return hidden

    def _record(self, ids: Tensor) -> tuple[list[_Call], Tensor, Tensor]:
        """Runs the model. Returns each block's arguments, the last hidden state, and the last tokens' logits."""
        calls: list[_Call] = []
        latest: Any = None

        def before(index: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            hidden, rest = _split(args, kwargs)
            in_turn = index == len(calls) and isinstance(hidden, Tensor) and hidden.shape[:2] == ids.shape
            if not in_turn or (index > 0 and not _same(hidden, latest)):
                raise _NotAChain
            calls.append(_Call(args[1:], rest))

        def after(_: Any, __: Any, output: Any) -> None:
            nonlocal latest
            latest, calls[-1].extras = main_output(output).clone(), extra_outputs(output)

        with ExitStack() as hooks:
            for index, block in enumerate(self._blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(before, index), with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(after))
            logits = forward(self._model, ids)
        if len(calls) != len(self._blocks):
            raise _NotAChain
        return calls, latest, logits[0, -4:].clone()


class Relay(Chain):
    """Blocks that also take an earlier block's keys and values, or arguments that the model recomputes from the token
    ids at each run. The state concatenates the hidden state, the shared keys and values, and the ids."""

    def embed(self, ids: Tensor) -> Tensor:
        return self._state(super().embed(ids), {}, ids)

    def run(self, index: int, hidden: Tensor) -> Tensor:
        shapes = {name: [part.shape for part in parts] for name, parts in self._calls[-1].shared.items()}
        widths = [heads * size for parts in shapes.values() for _, heads, _, size in parts]
        own, *pieces, marks = hidden.split([self._width, *widths, 1], dim=-1)
        ids = (marks[..., 0].detach() / ID_SCALE).long()
        with self._skipping(index, own):
            _, call = _call_of(self._blocks[index], self._model, ids)
        for name, parts in shapes.items():
            call.shared[name] = tuple(pieces.pop(0).unflatten(-1, (shape[1], -1)).transpose(1, 2) for shape in parts)
        out = main_output(self._blocks[index](own.clone(), *call.args, **call.kwargs))
        return self._state(out, call.shared, ids)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden[..., : self._width])

    def _state(self, hidden: Tensor, shared: Mapping[str, tuple[Tensor, ...]], ids: Tensor) -> Tensor:
        pieces = [
            part.transpose(1, 2).flatten(2)
            for name, like in self._calls[-1].shared.items()
            for part in shared.get(name) or map(torch.zeros_like, like)
        ]
        return torch.cat([hidden, *pieces, ids[..., None] * ID_SCALE], dim=-1)

    def _last_state(self, ids: Tensor, calls: list[_Call], hidden: Tensor) -> Tensor:
        self._width = hidden.shape[-1]
        state = self.embed(ids)
        for index in range(len(self._blocks)):
            state = self.run(index, state)
        return state


class Whole:
    """The whole decoder as one block, from the token ids to the head's input."""

    def __init__(self, model: Any, probes: Tensor) -> None:
        self._model = model
        self.prefixes = [""]
        head_input(model, probes[:1])  # A model that can't be run this way fails now.

    def embed(self, ids: Tensor) -> Tensor:
        return ids

    def run(self, index: int, hidden: Tensor) -> Tensor:
        return head_input(self._model, hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return logits_from(self._model, hidden)


def head_input(model: Any, ids: Tensor, cache: Any = None) -> Tensor:
    """Runs the model up to its head, and returns the head's input as [sequences, tokens, width]. With a KV `cache`, the
    tokens follow those that it holds, and are added to it."""
    hidden, _ = _call_of(model.get_output_embeddings(), model, ids, cache)
    if hidden.shape[:-1] != ids.shape:
        raise _no_head(model)
    return hidden


def logits_from(model: Any, hidden: Tensor) -> Tensor:
    """Runs the model's own forward with `hidden` fed to its head, so that any capping or scaling applies."""
    with model.get_output_embeddings().register_forward_pre_hook(lambda *_: hidden):
        return forward(model, torch.zeros(1, 1, dtype=torch.long, device=hidden.device))[0]


def forward(model: Any, ids: Tensor, cache: Any = None) -> Tensor:
    if cache is not None:
        return model(input_ids=ids, cache=cache, use_cache=True).logits.float()
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits.float()


def _split(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    rest = dict(kwargs)
    return args[0] if args else rest.pop("hidden_states", None), rest


def _call_of(module: nn.Module, model: Any, ids: Tensor, cache: Any = None) -> tuple[Tensor, _Call]:
    """Runs the model until it calls `module`. Returns that call's hidden state and its other arguments."""

    def stop(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden, rest = _split(args, kwargs)
        raise _Reached(hidden, _Call(args[1:], rest))

    with module.register_forward_pre_hook(stop, with_kwargs=True):
        try:
            forward(model, ids, cache)
        except _Reached as reached:
            return reached.args
    raise _no_head(model)


def _no_head(model: Any) -> InputError:
    name = type(model).__name__
    return InputError(f"{name} doesn't call its head on every position, so woq can't score it, and needs --method rtn.")


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a == b) | (a != a)).all())
    return type(a) is type(b) and bool(a == b)


def _same_arguments(a: _Call, b: _Call) -> bool:
    if a.shared:
        return False
    (leaves, layout), (others, other_layout) = (tree_flatten((call.args, call.kwargs)) for call in (a, b))
    return layout == other_layout and all(map(_same, leaves, others))
