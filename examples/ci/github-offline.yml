# This workflow is for a runner with no internet. Fill /srv/woq on a connected machine of the same platform, and copy
# that folder to the runner:
#
#   pip wheel --wheel-dir /srv/woq/wheels PATH_TO_WOQ
#   HF_HOME=/srv/woq/huggingface woq quantize MODEL -o /tmp/discard.safetensors
#   cp lambada_test.jsonl /srv/woq/data/    # for tasks other than fidelity
name: Accuracy gate, offline

on: [push, pull_request]

permissions:
  contents: read

jobs:
  gate:
    runs-on: [self-hosted, linux]
    env:
      HF_HUB_OFFLINE: "1"
      HF_HOME: /srv/woq/huggingface
      WOQ_DATA_DIR: /srv/woq/data
      WOQ_CACHE_DIR: /srv/woq/cache
    steps:
      - uses: actions/checkout@v5
      - name: Install woq
        run: |
          python3 -m venv --clear .venv
          .venv/bin/pip install --no-index --find-links /srv/woq/wheels woqtool
      - name: List what is missing
        run: .venv/bin/woq run smoke.yaml --check
      - run: .venv/bin/woq run smoke.yaml --out woq-report
