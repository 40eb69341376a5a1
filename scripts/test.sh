#!/usr/bin/env bash
# scripts/test.sh [--vllm VERSION] [--full] [pytest options]: set up, lint, type-check and test.
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/venv.sh"
options=()
while (($#)); do
    case $1 in
    --vllm) use_release "${2:-}" && shift ;;
    --vllm=*) use_release "${1#*=}" ;;
    *) options+=("$1") ;;
    esac
    shift
done
ensure_venv dev
cd "$root"
export PATH=$venv/bin:$PATH
# Tests start Python many times, and would compile torch and vLLM anew each time.
unset PYTHONDONTWRITEBYTECODE
# Each of pytest's two workers keeps to one core.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# The hooks use .venv, and their result does not depend on vLLM's version.
[[ $venv != "$root/.venv" ]] || pre-commit run --all-files --show-diff-on-failure
# In the order of collection, the slow integration tests come first.
exec pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "${options[@]}"
