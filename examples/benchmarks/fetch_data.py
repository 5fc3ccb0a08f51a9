"""Downloads the texts that the measurements use from the Hub, into the working folder.

WikiText-2 is by Merity et al. (2016), from Wikipedia's authors under CC BY-SA. LAMBADA is by Paperno et al. (2016).
"""

import json
from pathlib import Path

import datasets

for split, name in {"validation": "wiki.valid.raw", "test": "wiki.test.raw"}.items():
    lines = datasets.load_dataset("Salesforce/wikitext", "wikitext-2-raw-v1", split=split)["text"]
    Path(name).write_bytes("".join(line or " \n" for line in lines).encode())  # The Hub stores a blank line as "".

passages = datasets.load_dataset("EleutherAI/lambada_openai", "default", split="test")["text"]
Path("lambada_test.jsonl").write_bytes("".join(json.dumps({"text": text}) + "\n" for text in passages).encode())
