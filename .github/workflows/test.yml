name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 0"

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: ${{ github.event_name == 'schedule' && 150 || 75 }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for vLLM and its CUDA libraries
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - if: github.event_name != 'schedule'
        run: .ci/run
      - if: github.event_name == 'schedule'
        run: scripts/test.sh --full
