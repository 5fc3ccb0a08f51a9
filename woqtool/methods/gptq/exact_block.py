"""One block of the float model, run once on every window for all the files of a run."""

from torch import Tensor

from woqtool.base.progress import notice_once
from woqtool.calibration.job import Job
from woqtool.calibration.stages import dissect, takes_batches
from woqtool.calibration.workspace import Store


class ExactBlock:
    def __init__(self, job: Job, index: int, stream: Store) -> None:
        """Advances `stream` from the block's input to its output."""
        self.index, self._network = index, job.network
        self.anatomy = dissect(job.network, index, stream.get(0, job.network.device))
        size = self._batch_size(job, stream)
        self.training, held_out = (_batches(windows, size) for windows in (job.training, job.held_out))
        self.batches = self.training + held_out
        # Each stage's targets, by its first name: its input, or the residual stream that it has added to.
        self.targets = self._run(job, stream)
        job.network.release()

    def _batch_size(self, job: Job, stream: Store) -> int:
        first = stream.get_batch(job.training[: job.batch_size], self._network.device)
        if len(first) == 1 or takes_batches(self._network, self.index, self.anatomy, first):
            return job.batch_size
        notice_once("This model's blocks can't take several windows at once, so they take one at a time.")
        return 1

    def _run(self, job: Job, stream: Store) -> dict[str, Store]:
        network = self._network
        stages = {stage.names[0]: stage for stage in self.anatomy.stages_for(job.layers)}
        targets = {name: Store(job.workspace) for name in stages}
        residual: Tensor

        def watch(name: str, x: Tensor, bias: Tensor | None) -> Tensor:
            nonlocal residual
            out = network.apply(name, x, bias)
            if stage := stages.get(name):
                if stage.gain:
                    residual = residual.add(out.view_as(residual), alpha=stage.gain)
                targets[name][batch[0]] = residual if stage.gain else x.clone()
            return out

        with network.using({}, watch):
            for batch in self.batches:
                residual = stream.get_batch(batch, network.device)
                stream.set_batch(batch, network.blocks.run(self.index, residual))
        return targets


def _batches(windows: list[int], size: int) -> list[list[int]]:
    """Splits the windows into batches. A store of whole batches keys each by its first window."""
    return [windows[start : start + size] for start in range(0, len(windows), size)]
