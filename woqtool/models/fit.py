"""Whether a checkpoint's tensors are those that its config calls for."""

from contextlib import suppress

from woqtool.checkpoint import format as fmt
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine.native.config import read_decoder_config
from woqtool.engine.native.specs import LinearSpec
from woqtool.errors import Unsupported
from woqtool.models.model_files import CONFIG


def verify_fit(checkpoint: Checkpoint) -> None:
    """Against both of its configs, since each engine reads one. transformers is asked only where there is doubt."""
    checkpoint.require_recorded_scale_type()
    with suppress(Unsupported):
        if _plainly_fits(checkpoint):
            return

    from woqtool.models.assets import Assets
    from woqtool.models.loading import require_fit
    from woqtool.models.structure import Structure

    for prefix in (fmt.FILES, fmt.RESOLVED):
        if prefix + CONFIG in checkpoint.extents:
            files = {CONFIG: checkpoint.read(prefix + CONFIG).tobytes()}
            require_fit(checkpoint, Structure(Assets(files, str(checkpoint.path))))


def _plainly_fits(checkpoint: Checkpoint) -> bool:
    config = read_decoder_config(checkpoint)
    published, resolved = (checkpoint.json_file(prefix + CONFIG) for prefix in (fmt.FILES, fmt.RESOLVED))
    if "text_config" in resolved:  # only transformers knows its towers
        return False
    sizes = [key for key, value in published.items() if isinstance(value, int) or key == "model_type"]
    expected, sides = config.shapes(), {spec.name: (spec.n, spec.k) for spec in config.parts(LinearSpec)}
    return (
        all(resolved.get(key, published[key]) == published[key] for key in sizes)
        and all(spec.shape == expected[name] for name, spec in checkpoint.used_floats.items())
        and all((layer.n, layer.k) == sides.get(name) for name, layer in checkpoint.layers.items())
    )
