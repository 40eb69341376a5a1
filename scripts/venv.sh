# shellcheck shell=bash
# Sourced by the other scripts: sets $root and $venv, and defines ensure_venv.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# ensure_venv [EXTRA]: install the base vLLM and this project, unless that is done.
ensure_venv() {
    local stamp=$venv/.installed${1:+-$1} python=${PYTHON:-python3} base wanted
    base=$(grep -oE '[0-9]+\.[0-9A-Za-z.]+' "$root/patches/base-version" | tail -n 1)
    wanted="$root $base $(cksum <"$root/setup.cfg")"
    [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return

    echo "Setting up $venv with vLLM $base. The first time takes a few minutes." >&2
    if [[ ! -x $venv/bin/uv ]]; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "error: vLLM needs Python 3.11 or later. Point PYTHON at one." >&2
            exit 1
        }
        "$python" -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv
    fi
    (cd "$root" && "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" \
        "vllm==$base" --editable ".${1:+[$1]}")
    echo "$wanted" >"$stamp"
}
