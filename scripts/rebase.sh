#!/usr/bin/env bash
# scripts/rebase.sh [--write] [--report FILE] TARGET | --continue | --abort
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/venv.sh"
run_rebaser rebase "$@"
