"""Writes the texts that the measurements use into the working folder, from the Hub.

WikiText-2 is by Merity et al. (2016), from Wikipedia's authors under CC BY-SA. LAMBADA is by Paperno et al. (2016).
"""

import json
from pathlib import Path

import datasets

for split, name in {"validation": "wiki.valid.raw", "test": "wiki.test.raw"}.items():
    lines = datasets.load_dataset("Salesforce/wikitext", "wikitext-2-raw-v1", split=split)["text"]
    Path(name).write_bytes("".join(line or " \n" for line in lines).encode())  # the Hub's blank lines are empty

passages = datasets.load_dataset("EleutherAI/lambada_openai", "default", split="test")["text"]
Path("lambada_test.jsonl").write_bytes("".join(json.dumps({"text": text}) + "\n" for text in passages).encode())
