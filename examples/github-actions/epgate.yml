# Copy this to .github/workflows/, and policy.toml and requirements.txt to .ci/. Make `admit` a required check.
# See docs/receipts.md, "Gating a merge".
name: epgate

on:
  # Unlike pull_request, this runs the base branch's workflow, and gives a fork's change the key.
  # Use it only once the environment below has required reviewers.
  pull_request_target:

env:
  PYTHON_VERSION: "3.12"

permissions:
  contents: read

jobs:
  measure:
    runs-on: self-hosted  # add the label of your GPU runners
    # This job runs the change's code beside the key. Give the environment required reviewers, and the secret.
    environment: gpu-signing
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          path: change
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ env.PYTHON_VERSION }}
      - name: Install the base branch's epgate
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install -r base/.ci/requirements.txt
      - name: Measure
        working-directory: change
        env:
          EPGATE_KEY: ${{ secrets.EPGATE_KEY }}
        run: >-
          "$RUNNER_TEMP/venv/bin/epgate" run --subject moe/transport.py:Transport
          --device cuda --world 8 --model qwen3.5-397b --out "$RUNNER_TEMP/receipts"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: receipts
          path: ${{ runner.temp }}/receipts
          overwrite: true

  admit:
    needs: measure
    # GitHub counts a skipped job as a pass, so this one runs whatever became of `measure`.
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 15
    defaults:
      run:
        shell: bash  # with pipefail
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          persist-credentials: false
      # Read, never run.
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          path: change
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ env.PYTHON_VERSION }}
      - run: pip install -r base/.ci/requirements.txt
      - uses: actions/download-artifact@v7
        continue-on-error: true  # with no receipts, `verify` denies and says what is missing
        with:
          name: receipts
          path: receipts
      - name: Verify with the base branch's policy and keys
        run: |
          mkdir -p receipts
          epgate verify receipts --policy base/.ci/policy.toml --root change --markdown | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Show the coverage
        if: always()
        run: epgate inspect receipts --policy base/.ci/policy.toml --markdown >> "$GITHUB_STEP_SUMMARY"
