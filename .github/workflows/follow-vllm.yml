name: Follow vLLM

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: follow-vllm

jobs:
  # Installs and runs the new vLLM, so it can write nothing.
  rebase:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [release, main]
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for vLLM and its CUDA libraries
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: scripts/follow.sh ${{ matrix.target == 'main' && '--main' || '' }} --save "$RUNNER_TEMP/finding.json"
      - uses: actions/upload-artifact@v4
        with:
          name: finding-${{ matrix.target }}
          path: ${{ runner.temp }}/finding.json

  # Runs only this commit's own code, with the standard library, git and gh.
  publish:
    needs: rebase
    # A failure for one target must not hold up the other.
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    strategy:
      fail-fast: false
      matrix:
        target: [release, main]
    permissions:
      contents: write
      issues: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          name: finding-${{ matrix.target }}
          path: ${{ runner.temp }}/finding
      - env:
          GH_TOKEN: ${{ github.token }}
          PYTHONPATH: overlay
        run: |
          gh auth setup-git
          python -P -m vllm_overlay publish "$RUNNER_TEMP/finding/finding.json"
