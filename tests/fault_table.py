"""The gate against sound and faulty checkpoints of real models, as a Markdown table.

    python -m tests.fault_table FOLDER [--model ID]...

The recipe's only gate passes anything. FOLDER keeps the checkpoints and each result, so that a stopped run goes on.
"""

import argparse
import itertools
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import yaml

import woqtool
from tests import fault_generator
from woqtool.base.text import markdown_table
from woqtool.evaluation.fidelity import default_text

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
GRIDS = [
    {"scheme": "sym", "group_size": 32, "scale_dtype": "fp16"},
    {"scheme": "asym"},
    {"scheme": "sym", "sym_range": "restricted", "group_size": "channel", "head_bits": 4},
]
FAULTS_OF_EACH_MODEL = 52


def sound_settings(text, samples, length):
    """So little text makes a method move weights more than usual, which is the harder case."""
    calibration = {"calibration": str(text), "samples": samples, "seq_len": length}
    for turn, bits in enumerate((2, 3, 4, 8)):
        yield from ({"method": "rtn", "bits": bits} | grid for grid in GRIDS)
        for method, grid in zip(("gptq", "tuned"), (GRIDS[turn % 2], GRIDS[1 - turn % 2]), strict=True):
            yield {"method": method, "bits": bits} | grid | calibration


def gate(model, checkpoint):
    recipe = {
        "model": str(model),
        "variants": [{"checkpoint": checkpoint.name}],
        "eval": {"tasks": "fidelity", "limit": 2, "context": 128},
        "gates": [{"metric": "fidelity.top1", "min": 0}],
    }
    (path := checkpoint.with_suffix(".yaml")).write_text(yaml.safe_dump(recipe))
    return woqtool.run_recipe(path).variants[0]


def check_sound(model, path, settings):
    if not path.exists():
        woqtool.quantize(model, path, **settings)
    variant = gate(model, path)
    return {"passed": variant.passed, "findings": variant.findings, "scores": variant.results.get("fidelity")}


def check_fault(model, path, kind, random):
    with pytest.MonkeyPatch.context() as patch:
        injected = fault_generator.inject(kind, path, faulty := path.with_name("faulty.safetensors"), random, patch)
        variant = gate(model, faulty)
    located = fault_generator.is_located(injected, variant.findings)
    return {
        "stage": injected.stage,
        "caught": variant.exit_code == 1,
        "located": located,
        "findings": variant.findings[:3],
    }


def remembered(path, work, *arguments):
    if not path.exists():
        path.write_text(json.dumps(work(*arguments)))
    return json.loads(path.read_text())


def main(root, models):
    sound, faulty, kls = defaultdict(list), defaultdict(list), defaultdict(list)
    for model in models:
        (folder := root / model.rpartition("/")[2]).mkdir(parents=True, exist_ok=True)
        (text := folder / "text.txt").write_text(default_text()[4000:], encoding="utf-8")
        paths = []
        for number, settings in enumerate(sound_settings(text, 4, 256)):
            paths.append(path := folder / f"{number}.safetensors")
            sound[settings["method"]].append(remembered(path.with_suffix(".json"), check_sound, model, path, settings))
            if "head_bits" not in settings:  # a narrow head would swamp the rest
                kls[settings["method"] == "rtn", settings["bits"]].append(sound[settings["method"]][-1]["scores"]["kl"])
        kinds = itertools.cycle(fault_generator.kinds(paths[0]))
        for number, kind in zip(range(FAULTS_OF_EACH_MODEL), kinds, strict=False):
            random = np.random.default_rng([number, len(model)])
            arguments = (model, fault_generator.pick(random, paths), kind, random)
            result = remembered(folder / f"fault {number}.json", check_fault, *arguments)
            faulty[result["stage"]].append(result)

    def count(results, key):
        return str(sum(bool(result[key]) for result in results))

    rows = [(stage, str(len(r)), count(r, "caught"), count(r, "located")) for stage, r in faulty.items()]
    print(markdown_table(("Stage of the fault", "Injected", "Failed the gate", "Located"), rows, 1), end="\n\n")
    rows = [(method, str(len(r)), count(r, "passed"), count(r, "findings")) for method, r in sound.items()]
    print(markdown_table(("Method", "Sound checkpoints", "Passed", "With a finding"), rows, 1), end="\n\n")
    rows = [
        (name, *(f"{min(kls[is_rtn, bits]):.2g} to {max(kls[is_rtn, bits]):.2g}" for bits in (8, 4, 3, 2)))
        for name, is_rtn in (("rounded", True), ("calibrated", False))
    ]
    print(markdown_table(("KL", "8 bits", "4 bits", "3 bits", "2 bits"), rows, 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", action="append")
    arguments = parser.parse_args()
    main(arguments.folder.absolute(), arguments.model or MODELS)
