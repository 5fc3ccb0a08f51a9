"""`--method tuned`: gptq, and then one pass of learning from the float model, in rounds.

A round learns scales, and at 2 bits then moves the codes that its gradients show to be wrong. Each of the two results
is kept only if it is the best so far on held-out text.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from woqtool.base.progress import notice, progress, status
from woqtool.calibration.job import Job
from woqtool.methods.gptq.block_solver import Streams
from woqtool.methods.gptq.solve import BlockWeights, solve_blocks, stored_ends
from woqtool.methods.table import Solution
from woqtool.methods.tuned.learner import Learner, learner_of
from woqtool.methods.tuned.objectives import Objective, Weights, block_distance, model_divergence

ROUND_WINDOWS = 64
PROBES = 2
# Adam's learning rates for a scale's logarithm, times the number of codes. They were chosen on held-out text, at int3.
GROUP_RATE = 0.0032
ROW_RATE = 0.0024
WARM_UP_STEPS = 3


def solve(jobs: Sequence[Job]) -> list[Solution]:
    can_learn, by_block = bool(jobs[0].held_out), jobs[0].by_block
    if not can_learn:
        notice("With one window of text none can be held out, so the weights stay as gptq solves them.")
    solved = solve_blocks(jobs, _tune_block if can_learn and by_block else None)
    solutions: list[Solution] = []
    for job, (solution, streams) in zip(jobs, solved, strict=True):
        linears = {name: read for name, read in solution.items() if job.layers[name].role == "linear"}
        solutions.append({**solution, **(_tune_model(job, linears, streams) if can_learn and not by_block else {})})
    return solutions


def _tune_block(job: Job, index: int, weights: BlockWeights, streams: Streams) -> BlockWeights:
    tuning = Tuning(job, partial(block_distance, job, index, streams, stored_ends(job)), weights)
    for number in range(len(tuning.rounds) if weights else 0):
        tuning.learn(number, lambda _: None)
    return tuning.best


def _tune_model(job: Job, start: Solution, streams: Streams) -> Solution:
    workspace, total = job.workspace, len(_rounds(job))

    def entry(done: int, name: str) -> str:
        return f"tuned {done} {name}"

    def readers(done: int) -> Solution:
        if not done:
            return start
        return {name: workspace.weight_reader(entry(done, name), job.layers[name]) for name in start}

    finished = next((n for n in range(total, 0, -1) if all(workspace.has(entry(n, name)) for name in start)), 0)
    if not start or finished == total:
        return readers(finished)
    if finished:
        status(f"Going on from an earlier run, which finished {finished} of {total} rounds of tuning.")
    plain = {name: job.network.rounded(layer) for name, layer in job.layers.items() if name not in start}
    objective = partial(model_divergence, job, streams, {**plain, **stored_ends(job)})
    with progress("Tuning", sum(map(len, _rounds(job)[finished:]))) as advance:
        tuning = Tuning(job, objective, {name: read() for name, read in readers(finished).items()})
        for number in range(finished, total):
            before = tuning.best_loss
            moved = tuning.learn(number, advance)
            for name, weight in tuning.best.items():
                workspace.save_weight(entry(number + 1, name), weight)
            for name in start:
                workspace.remove(entry(number, name))
            codes = f", with {moved:,} codes moved" if moved else ""
            status(f"Round {number + 1} of {total}: held-out KL from {before:.4g} to {tuning.best_loss:.4g}{codes}")
    return readers(total)


def _rounds(job: Job) -> list[list[int]]:
    shuffled = np.random.default_rng(job.seed).permutation(job.training)
    return [part.tolist() for part in np.array_split(shuffled, -(-len(shuffled) // ROUND_WINDOWS))]


class Tuning:
    """The rounds of tuning. Each starts from nothing but the best weights so far, so a run can resume from those."""

    def __init__(self, job: Job, objective: Objective, start: BlockWeights) -> None:
        self._job, self._objective = job, objective
        self.rounds = _rounds(job)
        self.best = start
        self.best_loss = self._held_out_loss(self._learners())

    def learn(self, number: int, advance: Callable[[float], None]) -> int:
        """Runs one round. Returns how many codes it moved, or 0 if the moves were not kept."""
        windows, learners = self.rounds[number], self._learners()
        rates = [
            {"params": [gains], "rate": rate / learner.code_count}
            for learner in learners.values()
            for gains, rate in ((learner.group_gains, GROUP_RATE), (learner.row_gains, ROW_RATE))
        ]
        optimizer = torch.optim.Adam(rates, betas=(0.9, 0.99), eps=1e-12)
        done, total = sum(map(len, self.rounds[:number])), sum(map(len, self.rounds))
        for step, window in enumerate(windows):
            for group in optimizer.param_groups:
                group["lr"] = group["rate"] * min(1, (step + 1) / WARM_UP_STEPS) * (1 - (done + step) / total)
            with torch.enable_grad():
                self._objective(learners, window, None)
            optimizer.step()
            optimizer.zero_grad()
            advance(1)
        self._keep_if_better(learners)
        return self._move_codes(learners, windows)

    def _move_codes(self, learners: Mapping[str, Learner], windows: list[int]) -> int:
        moving = [learner for learner in learners.values() if learner.moves_codes]
        if not moving:
            return 0
        for learner in moving:
            learner.probing = True
        for window in windows[:PROBES]:
            with torch.enable_grad():
                self._objective(learners, window, np.random.default_rng([self._job.seed, window]))
        moved = sum(learner.move_codes(len(windows), len(windows[:PROBES])) for learner in moving)
        return moved if moved and self._keep_if_better(learners) else 0

    def _learners(self) -> dict[str, Learner]:
        return {name: learner_of(weight, self._job.network.products) for name, weight in self.best.items()}

    def _held_out_loss(self, weights: Weights) -> float:
        return float(np.mean([self._objective(weights, window, None) for window in self._job.held_out]))

    def _keep_if_better(self, learners: Mapping[str, Learner]) -> bool:
        loss = self._held_out_loss(learners)
        if better := loss < self.best_loss:
            self.best_loss, self.best = loss, {name: learner.weight() for name, learner in learners.items()}
        return better
