#!/usr/bin/env bash
# scripts/apply.sh [--check] [--reverse] [--only NAMES] CHECKOUT: needs only git and Python.
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/venv.sh"
require_python
run_overlay "$python" apply "$@"
