"""`--method gptq` and `quick`: one pass through the blocks, each solved on the output of those before it."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from woqtool.base.progress import notice, progress, status
from woqtool.base.text import human_seconds, some_of
from woqtool.calibration.effect import Effect
from woqtool.calibration.job import Job, Solution
from woqtool.calibration.network import Multiplier
from woqtool.calibration.products import Gram
from woqtool.calibration.sensitivity import end_effects, sweep
from woqtool.methods.gptq.block_solver import BlockSolver, Streams, sensitivity_entry
from woqtool.methods.gptq.solver import Solver, usable
from woqtool.quant.grid import Weight
from woqtool.quant.layer import Layer
from woqtool.sources.site import Site
from woqtool.sources.tensors import to_numpy
from woqtool.storage.checkpoint.format import EXPERTS
from woqtool.storage.safetensors import matrix_runs

# A layer's outputs make up for each other up to this many, and this many times its inputs. Wider layers feed an
# activation function, which leaves their outputs' effects almost uncorrelated.
MOST_OUTPUTS = 8192
MOST_WIDENING = 3

BlockWeights = Mapping[str, Weight]
# Improves a block's weights. By then the exact stream is at the block's output, and the other still at its input.
Refinement = Callable[[int, BlockWeights, Streams], BlockWeights]


def solve(job: Job) -> Solution:
    solution, _ = solve_blocks(job)
    return solution


def has_output_moment(site: Site) -> bool:
    return site.n <= min(MOST_OUTPUTS, MOST_WIDENING * site.k) and EXPERTS not in site.name


def stored_ends(job: Job) -> dict[str, Multiplier]:
    """The embedding, the head, and any linear outside the blocks, as the file will have them."""
    network, solved = job.network, _solved_ends(job)
    inside = {name for names in network.linears for name in names}
    return {
        name: network.stored(name, solved[name]()) if name in solved else network.rounded(layer)
        for name, layer in job.layers.items()
        if name not in inside
    }


def _solved_ends(job: Job) -> Solution:
    names = job.workspace.load_value("ends") if job.solves_ends else []
    return {name: partial(job.workspace.load_weight, _weight_entry(name), job.layers[name]) for name in names}


def _has_ends(job: Job) -> bool:
    has = job.workspace.has
    return not job.solves_ends or (has("ends") and all(has(_weight_entry(name)) for name in _solved_ends(job)))


def solve_blocks(job: Job, refine: Refinement | None = None) -> tuple[Solution, Streams]:
    """The streams are those after the last block."""
    workspace = job.workspace
    blocks = [[name for name in names if name in job.layers] for names in job.network.linears]
    depth = len(blocks)
    entries = [[f"block {index}", *map(_weight_entry, names)] for index, names in enumerate(blocks)]
    finished = next((index for index in range(depth) if not all(map(workspace.has, entries[index]))), depth)
    if finished:
        status(f"Going on from an earlier run, which finished {finished} of {depth} blocks.")
    measured = all(workspace.has(sensitivity_entry(name)) for names in blocks[finished:] for name in names)
    if not (measured or job.is_quick) or not _has_ends(job):
        _measure_outputs(job, blocks)
    ends = stored_ends(job)
    first, streams = _open_streams(job, finished, ends)

    started = time.monotonic()
    with progress("Solving", depth - first, logged=False) as advance:
        for index in range(first, depth):
            solver = BlockSolver(job, index, streams, ends)
            if index < finished:
                known = {name: workspace.load_weight(_weight_entry(name), job.layers[name]) for name in blocks[index]}
                solver.solve(known)
                error = solver.advance(known if refine else None)
            else:
                solver.solve()
                error = solver.advance(refine(index, solver.solved, streams) if refine else None)
                _save_block(job, index, solver)
            del solver
            _save_streams(job, index + 1, streams)
            left = (time.monotonic() - started) / (index + 1 - first) * (depth - index - 1)
            status(f"Block {index + 1} of {depth}: error {error:.1%}, {human_seconds(left)} left")
            advance(1)

    outcomes = [workspace.load_value(f"block {index}") for index in range(depth)]
    unreached = [name for outcome in outcomes for name in outcome["unreached"]]
    damped = [name for outcome in outcomes for name in outcome["damped"]]
    if damped and not job.is_quick:
        notice(f"The text gave too few or too similar tokens for {some_of(damped)}, so they were damped more.")
    if plain := unreached + [name for name in ends if job.layers[name].role == "linear"]:
        notice(f"No calibration token reaches these within a block, so they are rounded plainly: {', '.join(plain)}.")
    names = [name for names in blocks for name in names if name not in unreached]
    readers = {name: partial(workspace.load_weight, _weight_entry(name), job.layers[name]) for name in names}
    return {**readers, **_solved_ends(job)}, streams


def _weight_entry(name: str) -> str:
    return f"solved {name}"


def _measure_outputs(job: Job, blocks: list[list[str]]) -> None:
    grams: dict[str, Gram] = {}

    def observe(name: str, _: Tensor, gradient: Tensor) -> None:
        site = job.network.sites[name]
        if name in job.layers and has_output_moment(site) and not job.is_quick:
            if name not in grams:
                grams[name] = Gram(site.n, job.network.products)
            grams[name].add(functional.normalize(gradient, eps=1e-30))  # or a few tokens would drown out the rest

    ends = {} if _has_ends(job) else end_effects(job, job.layers)
    for index in sweep(job, observe, "Measuring each layer's effect", ends):
        for name in blocks[index]:
            enough = name in grams and 2 * grams[name].rows >= job.network.sites[name].n
            moment = {"total": to_numpy(grams.pop(name).total().cpu())} if enough else {}
            job.workspace.save(sensitivity_entry(name), **moment)
        grams.clear()
    if not _has_ends(job):
        _solve_ends(job, ends)


def _solve_ends(job: Job, effects: Mapping[str, Effect]) -> None:
    """They come before the blocks, since a tied head is the first block's input too."""
    solved = [name for name, effect in effects.items() if usable(effect.inputs.total())]
    with progress("Solving the head and the embedding", sum(job.layers[name].n for name in solved)) as advance:

        def runs(layer: Layer) -> Iterator[Tensor]:
            for rows in matrix_runs(layer.n, layer.k):
                yield job.network.original(layer.name, rows)
                advance(rows.stop - rows.start)

        for name in solved:
            layer, inputs = job.layers[name], effects[name].inputs
            weight = Solver(inputs.total(), inputs.rows, job.network.products).solve_in_runs(runs(layer), layer)
            job.workspace.save_weight(_weight_entry(name), weight)
    job.workspace.save_value("ends", solved)


def _save_block(job: Job, index: int, solver: BlockSolver) -> None:
    for name, weight in solver.solved.items():
        job.workspace.save_weight(_weight_entry(name), weight)
    job.workspace.save_value(f"block {index}", {"unreached": solver.unreached, "damped": solver.damped})
    for name in solver.solved:
        job.workspace.remove(sensitivity_entry(name))


def _stream_entries(job: Job, index: int) -> list[str]:
    return [f"streams {index} {window}" for window in range(len(job.windows))]


def _save_streams(job: Job, index: int, streams: Streams) -> None:
    cpu = torch.device("cpu")
    for window, entry in enumerate(_stream_entries(job, index)):
        exact, quantized = streams.exact.get(window, cpu), streams.quantized.get(window, cpu)
        job.workspace.save(entry, exact=exact.numpy(), quantized=quantized.numpy())
    for entry in _stream_entries(job, index - 1):
        job.workspace.remove(entry)


def _open_streams(job: Job, finished: int, ends: Mapping[str, Multiplier]) -> tuple[int, Streams]:
    """At the latest block that they were saved for and that follows only finished ones, or else at the first."""
    streams = Streams(job.workspace.store(), job.workspace.store())
    for index in range(finished, 0, -1):
        if all(map(job.workspace.has, entries := _stream_entries(job, index))):
            for window, saved in enumerate(map(job.workspace.load, entries)):
                streams.exact[window] = torch.tensor(saved["exact"])
                streams.quantized[window] = torch.tensor(saved["quantized"])
            return index, streams
    for window in range(len(job.windows)):
        streams.exact[window] = job.network.blocks.embed(job.ids(window))
        with job.network.using(ends):
            streams.quantized[window] = job.network.blocks.embed(job.ids(window))
    return 0, streams
