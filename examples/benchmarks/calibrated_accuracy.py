"""Scores checkpoints in fp32: WikiText-2 over 32 windows of 512 tokens, and LAMBADA's first 1,000 passages.

WOQ_DATA_DIR must hold both data sets. The range printed for LAMBADA is the paired 95% confidence interval of the rise
in perplexity over the float model.
"""

import argparse
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from woqtool.base.cache import Cache
from woqtool.data.files import read_text
from woqtool.evaluation.batching import logit_chunks
from woqtool.evaluation.fidelity import make_windows
from woqtool.evaluation.harness import prepare_tasks
from woqtool.evaluation.paired import compare
from woqtool.evaluation.scores import TaskScores
from woqtool.evaluation.settings import EvalSettings
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.opening import open_target

TASK = "lambada_openai"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="the float model")
parser.add_argument("checkpoints", nargs="*")
arguments = parser.parse_args()
wiki = read_text(Path(os.environ["WOQ_DATA_DIR"], "wiki.test.raw"))
(lambada,) = prepare_tasks(EvalSettings((TASK,), limit=1000))


def score(model: str) -> dict[str, Any]:
    engine, logs = open_target(model).load(RuntimeOptions(compute="fp32")), []
    for window in make_windows(wiki, engine.tokenizer, 512, 32):
        hidden, targets = engine.hidden([window[:-1]], [511]), np.array(window[1:])
        for rows in logit_chunks(511, engine.vocabulary):
            logs.append(engine.score(hidden[rows], np.arange(rows.stop - rows.start), targets[rows])[0])
    return {"wiki": math.exp(-np.concatenate(logs).mean()), TASK: lambada.score(engine, None)[TASK].to_dict()}


exact = Cache().value(["calibrated accuracy", arguments.source], lambda: score(arguments.source))
baseline = TaskScores.from_dict(exact[TASK]).metrics["perplexity"]
for name in [arguments.source, *arguments.checkpoints]:
    scores = exact if name == arguments.source else score(name)
    metrics = TaskScores.from_dict(scores[TASK]).metrics
    low, high = compare(metrics["perplexity"], baseline).interval or (math.nan, math.nan)
    print(
        f"{name}: WikiText {scores['wiki']:.2f}, LAMBADA {metrics['perplexity'].value:.2f} "
        f"({low:+.1f} to {high:+.1f}), accuracy {metrics['acc'].value:.3f}",
        flush=True,
    )
