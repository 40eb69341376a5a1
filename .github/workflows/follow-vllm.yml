name: Follow vLLM

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: write
  issues: write
  pull-requests: write

concurrency:
  group: follow-vllm

jobs:
  follow:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      GH_TOKEN: ${{ github.token }}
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
      - run: gh auth setup-git
      - run: scripts/follow.sh --publish
