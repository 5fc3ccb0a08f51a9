"""Whether a checkpoint's tensors are those that its config calls for."""

from contextlib import suppress

from woqtool.checkpoint import format as fmt
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine.blueprint import matrix_shapes, read_blueprint
from woqtool.engine.families import Unsupported
from woqtool.models.location import CONFIG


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
    blueprint = read_blueprint(checkpoint)
    published, resolved = (checkpoint.json_file(prefix + CONFIG) for prefix in (fmt.FILES, fmt.RESOLVED))
    sizes = [key for key, value in published.items() if isinstance(value, int) or key == "model_type"]
    shapes = {name.removesuffix(".weight"): spec.shape for name, spec in checkpoint.floats.items()}
    shapes |= {name: (layer.n, layer.k) for name, layer in checkpoint.layers.items()}
    expected = matrix_shapes(blueprint, resolved.get("vocab_size", 0))
    return all(resolved.get(key, published[key]) == published[key] for key in sizes) and all(
        shapes[name] == shape for name, shape in expected.items()
    )
