"""`woq import`: another program's quantized model as a checkpoint, with the same values."""

import time
from pathlib import Path

from woqtool.base.errors import InputError
from woqtool.base.files import require_disk
from woqtool.base.option import one_of, require
from woqtool.formats.gptq import CONVENTIONS
from woqtool.locations.locate import locate
from woqtool.pipeline.output import checkpoint_path
from woqtool.pipeline.quantize import QuantizeResult


def import_model(
    model: str | Path, output: str | Path, revision: str | None, gptq_format: str | None, force: bool
) -> QuantizeResult:
    require("--gptq-format", gptq_format or CONVENTIONS[0], one_of(CONVENTIONS))
    path = checkpoint_path(output, [Path(model).expanduser()], force)
    location = locate(model, revision)

    from woqtool.formats.foreign import ForeignModel
    from woqtool.formats.importing import plan_import, write_import

    started = time.perf_counter()
    foreign = ForeignModel(location, gptq_format)
    if path.exists() and any(path.samefile(location.path(name)) for name in foreign.weight_files.sizes):
        raise InputError(f"{path} is one of the model's own files. Choose another path with -o.")
    plan = plan_import(foreign)
    require_disk(path, plan.file_bytes, f"Writing {path}", "choose another disk with -o")
    write_import(foreign, plan, path, force)
    seconds, size = time.perf_counter() - started, sum(foreign.weight_files.sizes.values())
    details = plan.summary()
    details |= {"path": str(path), "format_version": plan.format_version, "seconds": seconds}
    return QuantizeResult(path, plan.file_bytes, size, details["bits_per_weight"], seconds, details)
