"""Times `woq eval` on int4 GPT-2 and stock lm-eval on the float model, as entire commands, on LAMBADA."""

import argparse
import sys
import tempfile
from pathlib import Path

import lm_eval.tasks
import yaml
from measure import WOQ, measure

MODEL = "openai-community/gpt2"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="lambada_test.jsonl")
parser.add_argument("--limit", type=int, default=1000)
parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
parser.add_argument("--rounds", type=int, default=1)
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    task = yaml.safe_load((Path(lm_eval.tasks.__file__).parent / "lambada/lambada_openai.yaml").read_text())
    files = {"data_files": {"test": str(arguments.data.resolve())}}
    task |= {"task": "lambada_file", "dataset_path": "json", "dataset_name": None, "dataset_kwargs": files}
    Path(folder, "lambada_file.yaml").write_text(yaml.safe_dump(task))
    measure(*WOQ, "quantize", MODEL, "-o", packed := Path(folder, "packed.safetensors"))

    limit = f"--limit={arguments.limit}"
    stock = (sys.executable, "-m", "lm_eval", "--tasks=lambada_file", f"--include_path={folder}", "--device=cpu", limit)
    for _ in range(arguments.rounds):
        ours = measure(*WOQ, "eval", packed, "--task=lambada_openai", f"--data={arguments.data}", limit).seconds
        for dtype in arguments.dtypes:
            peer = measure(*stock, "--batch_size=16", f"--model_args=pretrained={MODEL},dtype={dtype}").seconds
            print(f"woq {ours:.1f} s; lm-eval in {dtype} {peer:.1f} s: {peer / ours:.2f} times as fast")
