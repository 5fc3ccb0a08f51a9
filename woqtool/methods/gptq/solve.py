"""`--method gptq` and `quick`: one pass through the blocks, each solved on the output of those before it.

Several files go through each block together, so that the float model runs only once.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import torch

from woqtool.base.progress import notice_once, progress, status
from woqtool.base.text import human_seconds, some_of
from woqtool.calibration.job import Job, combined
from woqtool.calibration.network import Multiplier
from woqtool.calibration.workspace import Store, Workspace
from woqtool.methods.gptq.block_solver import BlockSolver, Streams
from woqtool.methods.gptq.exact_block import ExactBlock
from woqtool.methods.gptq.hessians import hessian_entry, hessian_observer, load_hessian
from woqtool.methods.gptq.solver import Solver, is_usable
from woqtool.methods.table import Solution
from woqtool.quant.grid import Weight, join_rows
from woqtool.storage.safetensors import matrix_runs

BlockWeights = Mapping[str, Weight]
# A function that improves a solved block. The exact stream is at the block's output, and the quantized at its input.
Refinement = Callable[[Job, int, BlockWeights, Streams], BlockWeights]


def solve(jobs: Sequence[Job]) -> list[Solution]:
    return [solution for solution, _ in solve_blocks(jobs)]


def stored_ends(job: Job) -> dict[str, Multiplier]:
    """Returns the embedding, the head, and any linear outside the blocks, as the file will have them."""
    network, solved = job.network, _readers(job, job.workspace.load_value("ends"))
    inside = {name for names in network.linears for name in names}
    return {
        name: network.stored(name, solved[name]()) if name in solved else network.rounded(layer)
        for name, layer in job.layers.items()
        if name not in inside
    }


def solve_blocks(jobs: Sequence[Job], refine: Refinement | None = None) -> list[tuple[Solution, Streams]]:
    """Returns each file's solution, and its streams after the last block. It resumes from the blocks that are saved."""
    common, finished = combined(jobs), list(map(_finished_blocks, jobs))
    depth = len(common.blocks)
    if min(finished):
        status(f"Going on from an earlier run, which finished {min(finished)} of {depth} blocks.")
    _prepare(jobs, finished)
    ends_of = lru_cache(1)(lambda number: stored_ends(jobs[number]))  # Only one file's are in memory at a time.
    first, streams = _open_streams(jobs, min(finished), ends_of)

    def solve_block(number: int, exact: ExactBlock) -> float:
        job, index = jobs[number], exact.index
        solver = BlockSolver(job, exact, streams[number], ends_of(number))
        if index < finished[number]:
            known = {name: read() for name, read in _readers(job, job.blocks[index]).items()}
            solver.solve(known)
            return solver.advance(known if refine else None)
        solver.solve()
        error = solver.advance(refine(job, index, solver.solved, streams[number]) if refine else None)
        _save_block(job, index, solver)
        return error

    started = time.monotonic()
    with progress("Solving", depth - first, logged=False) as advance:
        for index in range(first, depth):
            exact = ExactBlock(common, index, streams[0].exact)
            errors = ", ".join(f"{solve_block(number, exact):.1%}" for number in range(len(jobs)))
            del exact
            for name in common.blocks[index]:
                common.shared.remove(hessian_entry(name))
            _save_streams(jobs, index + 1, streams)
            left = (time.monotonic() - started) / (index + 1 - first) * (depth - index - 1)
            status(f"Block {index + 1} of {depth}: error {errors}, {human_seconds(left)} left")
            advance(1)
    return list(zip(map(_solution, jobs), streams, strict=True))


def _finished_blocks(job: Job) -> int:
    entries = [[f"block {index}", *map(_weight_entry, names)] for index, names in enumerate(job.blocks)]
    return next((index for index, own in enumerate(entries) if not all(map(job.workspace.has, own))), len(entries))


def _prepare(jobs: Sequence[Job], finished: Sequence[int]) -> None:
    """Makes the Hessians that the remaining work needs, and solves the heads and the embeddings."""
    without_ends = [job for job in jobs if not _has_ends(job)]
    needed = {name for job in without_ends for name in job.ends}
    for job, count in zip(jobs, finished, strict=True):
        needed.update(*([] if job.is_quick else job.blocks[count:]))
    common = combined(jobs)
    if not all(common.shared.has(hessian_entry(name)) for name in needed):
        common.sweep([hessian_observer(common)], "Measuring each layer's effect")
    for job in without_ends:
        _solve_ends(job)


def _has_ends(job: Job) -> bool:
    workspace = job.workspace
    return workspace.has("ends") and all(workspace.has(_weight_entry(x)) for x in workspace.load_value("ends"))


def _solution(job: Job) -> Solution:
    """Returns the saved weights, and tells of the layers that were not solved as usual."""
    workspace, blocks = job.workspace, job.blocks
    inside = {name for names in blocks for name in names}
    outcomes = [workspace.load_value(f"block {index}") for index in range(len(blocks))]
    unreached = [name for outcome in outcomes for name in outcome["unreached"]]
    damped = [name for outcome in outcomes for name in outcome["damped"]]
    if damped and not job.is_quick:
        notice_once(f"The text gave too few or too similar tokens for {some_of(damped)}, so they were damped more.")
    if plain := unreached + [name for name, x in job.layers.items() if name not in inside and x.role == "linear"]:
        notice_once(
            f"No calibration token reaches these within a block, so they are rounded plainly: {', '.join(plain)}."
        )
    names = [name for names in blocks for name in names if name not in unreached]
    return _readers(job, names + workspace.load_value("ends"))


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


def _stream_entries(jobs: Sequence[Job], index: int) -> list[tuple[Workspace, list[str]]]:
    """Returns where the exact stream at a block's input is saved, and then where each quantized one is."""
    names = [f"stream {index} {window}" for window in range(len(jobs[0].windows))]
    return [(workspace, names) for workspace in (jobs[0].shared, *(job.workspace for job in jobs))]


def _stores(streams: Sequence[Streams]) -> list[Store]:
    return [streams[0].exact, *(own.quantized for own in streams)]


def _save_streams(jobs: Sequence[Job], index: int, streams: Sequence[Streams]) -> None:
    for store, (workspace, names) in zip(_stores(streams), _stream_entries(jobs, index), strict=True):
        for window, name in enumerate(names):
            workspace.save(name, values=store.get(window, torch.device("cpu")).numpy())
    for workspace, names in _stream_entries(jobs, index - 1):
        for name in names:
            workspace.remove(name)


def _open_streams(
    jobs: Sequence[Job], finished: int, ends_of: Callable[[int], Mapping[str, Multiplier]]
) -> tuple[int, list[Streams]]:
    """Returns the block to start at and its input: the latest saved input up to block `finished`, or else block 0's."""
    exact = Store(jobs[0].shared)
    streams = [Streams(exact, Store(job.workspace)) for job in jobs]
    for index in range(finished, 0, -1):
        entries = _stream_entries(jobs, index)
        if all(all(map(workspace.has, names)) for workspace, names in entries):
            for store, (workspace, names) in zip(_stores(streams), entries, strict=True):
                for window, name in enumerate(names):
                    store[window] = torch.tensor(workspace.load(name)["values"])
            return index, streams
    network = jobs[0].network
    for number, store in enumerate(_stores(streams)):
        with network.using(ends_of(number - 1) if number else {}):
            for window in range(len(jobs[0].windows)):
                store[window] = network.blocks.embed(jobs[0].ids(window))
    return 0, streams
