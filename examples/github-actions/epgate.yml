# Copy this to .github/workflows/, and policy.toml and requirements.txt to .ci/. Make `admit` a required check.
# See docs/receipts.md, "Gating a merge".
name: epgate

on:
  # Unlike pull_request, this runs the base branch's workflow, and gives a fork's change the key.
  # Use it only once the environment below has required reviewers.
  pull_request_target:

permissions:
  contents: read

jobs:
  admit:
    runs-on: self-hosted  # add the label of your GPU runners
    # This job runs the change's code beside the key. Give the environment required reviewers, and the secret.
    environment: gpu-signing
    timeout-minutes: 110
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
          python-version: "3.12"
      - name: Install the base branch's epgate
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install -r base/.ci/requirements.txt
      # A push, or a job that is run again, measures only what these receipts lack.
      - uses: actions/cache/restore@v4
        with:
          path: ${{ runner.temp }}/receipts
          key: receipts-${{ github.event.number }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: receipts-${{ github.event.number }}-
      - name: Measure what is missing, and judge by the base branch's policy and keys
        working-directory: change
        timeout-minutes: 50  # less than the job's, so that the modes that ended are still saved
        env:
          EPGATE_KEY: ${{ secrets.EPGATE_KEY }}
        run: >-
          "$RUNNER_TEMP/venv/bin/epgate" run --policy ../base/.ci/policy.toml --root . --out "$RUNNER_TEMP/receipts"
      - uses: actions/cache/save@v4
        if: always()
        with:
          path: ${{ runner.temp }}/receipts
          key: receipts-${{ github.event.number }}-${{ github.run_id }}-${{ github.run_attempt }}
      # The base branch's receipts are for the summary alone. Each of its commits is measured once.
      - uses: actions/cache@v4
        if: ${{ !cancelled() }}
        with:
          path: ${{ runner.temp }}/base-receipts
          key: base-receipts-${{ github.event.pull_request.base.sha }}
      - name: Show what changed on the run's page
        if: ${{ !cancelled() }}
        continue-on-error: true
        working-directory: base
        env:
          EPGATE_KEY: ${{ secrets.EPGATE_KEY }}
        run: |
          PATH="$RUNNER_TEMP/venv/bin:$PATH"
          mkdir -p "$RUNNER_TEMP/base-receipts"
          epgate run --policy .ci/policy.toml --out "$RUNNER_TEMP/base-receipts" || true
          epgate diff "$RUNNER_TEMP/base-receipts" "$RUNNER_TEMP/receipts" --policy .ci/policy.toml --root ../change \
            --markdown --html "$RUNNER_TEMP/receipts/change.html" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: receipts
          path: ${{ runner.temp }}/receipts
          overwrite: true
