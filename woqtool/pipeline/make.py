"""Carries out a plan by whichever route its settings need."""

from pathlib import Path

from woqtool.checkpoint.writer import Manifest
from woqtool.engine.runtime import Runtime
from woqtool.models.source import SourceModel
from woqtool.pipeline.run import write_checkpoint
from woqtool.pipeline.settings import QuantizeSettings


def make_checkpoint(
    source: SourceModel, plan: Manifest, settings: QuantizeSettings, output: Path, runtime: Runtime, force: bool = True
) -> Manifest:
    """Returns the plan as it was carried out."""
    if settings.needs_text:
        from woqtool.pipeline.calibrate import write_calibrated

        return write_calibrated(source, plan, settings, output, runtime, force)
    write_checkpoint(source, plan, output, runtime, force)
    return plan
