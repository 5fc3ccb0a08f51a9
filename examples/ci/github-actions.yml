# Copy to .github/workflows/, and set the repository variable WOQ_REQUIREMENT to where you keep woq,
# such as git+https://your.host/woq.git@COMMIT. The scores appear in the job's summary.
# The report files and woq's cache contain passages of your evaluation data, so only a private repository saves them.
name: Accuracy gate

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      WOQ_CACHE_DIR: ${{ github.workspace }}/.cache/woq
      WOQ_CACHE_MAX_GB: "2"
      HF_HOME: ${{ github.workspace }}/.cache/huggingface
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install woq
        env:
          WOQ_REQUIREMENT: ${{ vars.WOQ_REQUIREMENT }}
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "$WOQ_REQUIREMENT"
      - uses: actions/cache@v4
        with:
          path: .cache/huggingface/hub/models--*
          key: models-${{ hashFiles('smoke.yaml') }}
      # woq's cache is keyed by content, so any earlier copy is safe to restore.
      - uses: actions/cache@v4
        if: ${{ github.event.repository.private }}
        with:
          path: .cache/woq
          key: woq-${{ github.sha }}
          restore-keys: woq-
      - run: woq run smoke.yaml --out woq-report
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && github.event.repository.private }}
        with:
          name: woq-report
          path: woq-report
