"""Checks that a checkpoint has the tensors that its config calls for."""

from contextlib import suppress

from woqtool.base.errors import Unsupported
from woqtool.engines.native.config import read_decoder_config
from woqtool.families.specs import LinearSpec
from woqtool.locations.model_files import CONFIG
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.reader import Checkpoint


def verify_fit(checkpoint: Checkpoint) -> None:
    """Raises unless the tensors fit both the published and the resolved config, since each engine reads one."""
    checkpoint.require_recorded_scale_type()
    with suppress(Unsupported):
        if _plainly_fits(checkpoint):
            return

    from woqtool.engines.torch.loading import require_fit
    from woqtool.sources.assets import Assets
    from woqtool.sources.structure import Structure

    for prefix in (fmt.FILES, fmt.RESOLVED):
        if prefix + CONFIG in checkpoint.extents:
            files = {CONFIG: checkpoint.read(prefix + CONFIG).tobytes()}
            require_fit(checkpoint, Structure(Assets(files, str(checkpoint.path))))


def _plainly_fits(checkpoint: Checkpoint) -> bool:
    """Whether the native decoder's specs prove the fit, which spares importing transformers."""
    config = read_decoder_config(checkpoint)
    published, resolved = (checkpoint.json_file(prefix + CONFIG) for prefix in (fmt.FILES, fmt.RESOLVED))
    if "text_config" in resolved:  # only transformers knows the shapes of a multimodal model's towers
        return False
    sizes = [key for key, value in published.items() if isinstance(value, int) or key == "model_type"]
    expected, sides = config.shapes(), {spec.name: (spec.n, spec.k) for spec in config.parts(LinearSpec)}
    return (
        all(resolved.get(key, published[key]) == published[key] for key in sizes)
        and all(spec.shape == expected[name] for name, spec in checkpoint.used_floats.items())
        and all((layer.n, layer.k) == sides.get(name) for name, layer in checkpoint.layers.items())
    )
