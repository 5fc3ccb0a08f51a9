"""`woq diagnose`: the audit, on real activations, and a ranking of the healthy layers."""

from functools import partial

import numpy as np

from woqtool.audit.checkpoint.audit import audit
from woqtool.audit.finding import Diagnosis
from woqtool.audit.ranking import Ranking
from woqtool.audit.weights import sampled_error
from woqtool.engines.choice import load_checkpoint_engine, native_config
from woqtool.engines.torch.loading import require_fit
from woqtool.engines.torch.threads import use_threads
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.reader import Checkpoint

PROFILE_ROWS = 64


def diagnose(checkpoint: Checkpoint, source: SourceModel, options: RuntimeOptions) -> Diagnosis:
    runtime = options.resolve()
    use_threads(runtime.threads)
    require_fit(checkpoint, source.structure)
    ranking = Ranking(source)
    findings = audit(checkpoint, source, options, ranking)
    layers = ranking.layers(None if findings else partial(load_checkpoint_engine, checkpoint, options), options)
    engine = "native" if native_config(checkpoint, options) else "torch"
    return Diagnosis(findings, None, layers, {"engine": engine} | runtime.facts())


def error_profile(checkpoint: Checkpoint, source: SourceModel) -> dict[str, float]:
    require_fit(checkpoint, source.structure)
    with np.errstate(all="ignore"):
        return {
            layer.name: sampled_error(
                checkpoint.weight(layer.name),
                source.matrix(source.structure.sites[layer.name], slice(0, PROFILE_ROWS)),
                layer.method,
            )
            for layer in checkpoint.judged_layers
        }
