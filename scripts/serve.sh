#!/usr/bin/env bash
# scripts/serve.sh [MODEL] [vllm options]: set up, then serve through the overlay.
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/venv.sh"
ensure_venv
exec "$venv/bin/python" -P -m vllm_overlay.commands.quickstart "$@"
