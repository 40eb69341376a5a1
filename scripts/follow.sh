#!/usr/bin/env bash
# scripts/follow.sh [--main] [--publish] [--save FILE]: rebase onto vLLM's newest release, and test the result.
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/venv.sh"
run_rebaser follow "$@"
