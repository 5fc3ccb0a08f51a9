"""The choices of a calibrated run that depend on the free memory. They change its bytes, so cache keys hold them."""

from dataclasses import dataclass

from woqtool.methods.table import METHODS
from woqtool.pipeline.settings import SELF, QuantizeSettings

COPY_WIDTHS = (8, 4, 3)  # Widths for the model's copy that writes its own text. At int2 it writes gibberish.


@dataclass(frozen=True)
class Effort:
    by_block: bool  # Whether a step of tuning spans one block, and not the whole model.
    copy_bits: int | None  # The width of the copy that writes the model's own text, or None if it writes none.

    @classmethod
    def fullest(cls, settings: QuantizeSettings) -> "Effort":
        """Returns what a run with these settings does when memory is ample."""
        learns = METHODS[settings.method].learns
        adds_text = learns if settings.self_samples is None else settings.self_samples > 0
        writes = settings.reads_calibration and (settings.calibration == SELF or adds_text)
        return cls(not learns or settings.tune_by == "block", COPY_WIDTHS[0] if writes else None)

    @property
    def needs_spare_memory(self) -> bool:
        """Whether a run with less free memory could do less than this."""
        return not self.by_block or self.copy_bits is not None
