"""`--method gptq` and `quick`: one pass through the blocks, each solved on the output of those before it."""

import time
from collections.abc import Callable, Mapping

import torch

from woqtool.base.progress import notice, progress, status
from woqtool.base.text import human_seconds, some_of
from woqtool.calibration.job import Job
from woqtool.calibration.network import Multiplier
from woqtool.calibration.workspace import Store
from woqtool.methods.gptq.block_solver import BlockSolver, Streams
from woqtool.methods.gptq.hessians import hessian_entry, hessian_observer, load_hessian
from woqtool.methods.gptq.solver import Solver, is_usable
from woqtool.methods.table import Solution
from woqtool.quant.grid import Weight, join_rows
from woqtool.storage.safetensors import matrix_runs

BlockWeights = Mapping[str, Weight]
# A function that improves a solved block. The exact stream is at the block's output, and the quantized at its input.
Refinement = Callable[[int, BlockWeights, Streams], BlockWeights]


def solve(job: Job) -> Solution:
    return solve_blocks(job)[0]


def stored_ends(job: Job) -> dict[str, Multiplier]:
    """Returns the embedding, the head, and any linear outside the blocks, as the file will have them."""
    network, solved = job.network, _readers(job, job.workspace.load_value("ends"))
    inside = {name for names in network.linears for name in names}
    return {
        name: network.stored(name, solved[name]()) if name in solved else network.rounded(layer)
        for name, layer in job.layers.items()
        if name not in inside
    }


def solve_blocks(job: Job, refine: Refinement | None = None) -> tuple[Solution, Streams]:
    """Returns the solution, and the streams after the last block. It resumes from the blocks that are saved."""
    workspace, blocks = job.workspace, job.blocks
    depth = len(blocks)
    entries = [[f"block {index}", *map(_weight_entry, names)] for index, names in enumerate(blocks)]
    finished = next((index for index in range(depth) if not all(map(workspace.has, entries[index]))), depth)
    if finished:
        status(f"Going on from an earlier run, which finished {finished} of {depth} blocks.")
    has_ends = workspace.has("ends") and all(workspace.has(_weight_entry(x)) for x in workspace.load_value("ends"))
    unsolved = [] if job.is_quick else [name for names in blocks[finished:] for name in names]
    if not all(workspace.has(hessian_entry(name)) for name in unsolved + ([] if has_ends else job.ends)):
        job.sweep([hessian_observer(job)], "Measuring each layer's effect")
    if not has_ends:
        _solve_ends(job)
    ends = stored_ends(job)
    first, streams = _open_streams(job, finished, ends)

    started = time.monotonic()
    with progress("Solving", depth - first, logged=False) as advance:
        for index in range(first, depth):
            solver = BlockSolver(job, index, streams, ends)
            if index < finished:
                known = {name: read() for name, read in _readers(job, blocks[index]).items()}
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
    return _readers(job, names + workspace.load_value("ends")), streams


def _readers(job: Job, names: list[str]) -> Solution:
    return {name: job.workspace.weight_reader(_weight_entry(name), job.layers[name]) for name in names}


def _weight_entry(name: str) -> str:
    return f"solved {name}"


def _solve_ends(job: Job) -> None:
    """Solves the head and the embedding. They come before the blocks, since the embedding makes the blocks' input."""
    solved = []
    with progress("Solving the head and the embedding", sum(job.layers[name].n for name in job.ends)) as advance:
        for name in job.ends:
            hessian, tokens = load_hessian(job, name)
            if hessian is None or not is_usable(hessian):
                continue
            layer, solver, parts = job.layers[name], Solver(hessian, tokens, job.network.products), []
            for rows in matrix_runs(layer.n, layer.k):
                parts.append(solver.solve_rows(job.network.original(name, rows), layer.grid))
                advance(rows.stop - rows.start)
            job.workspace.save_weight(_weight_entry(name), join_rows(parts, layer.k))
            solved.append(name)
    job.workspace.save_value("ends", solved)


def _save_block(job: Job, index: int, solver: BlockSolver) -> None:
    for name, weight in solver.solved.items():
        job.workspace.save_weight(_weight_entry(name), weight)
    job.workspace.save_value(f"block {index}", {"unreached": solver.unreached, "damped": solver.damped})
    for name in solver.solved:
        job.workspace.remove(hessian_entry(name))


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
    """Returns the block to start at and its input: the latest saved input up to block `finished`, or else block 0's."""
    streams = Streams(Store(job.workspace), Store(job.workspace))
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
