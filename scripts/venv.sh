# shellcheck shell=bash
# Sourced by the other scripts: finds Python, and sets up the virtual environment.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
python=${PYTHON:-python3}

# versions_in FILE: the vLLM versions that a file in patches/ lists, one a line.
versions_in() {
    [[ ! -f $root/patches/$1 ]] || sed 's/#.*//' "$root/patches/$1" |
        grep -oE '[0-9]+\.[0-9A-Za-z.]+' || true
}
release=$(versions_in base-version)

# use_release VERSION: an older release of vLLM gets a virtual environment of its own.
use_release() {
    local supported
    supported=$(versions_in base-version; versions_in older-releases)
    grep -qxF -- "$1" <<<"$supported" && [[ $1 != *$'\n'* ]] || {
        echo "error: --vllm is '$1'. Choose from ${supported//$'\n'/, }." >&2
        exit 1
    }
    [[ $1 == "$release" ]] || venv=$root/.venv-$1
    release=$1
}

require_python() {
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "error: this needs Python 3.11 or later. Point PYTHON at one." >&2
        exit 1
    }
}

# run_overlay PYTHON ARGUMENTS: become this clone's `vllm-overlay`.
run_overlay() {
    PYTHONPATH=$root/overlay exec "$1" -B -P -m vllm_overlay "${@:2}"
}

# ensure_venv [EXTRA]: install this project and vLLM, unless that is done.
# The extra `rebase` needs no vLLM.
ensure_venv() {
    local stamp=$venv/.installed${1:+-$1} wanted
    wanted="$root $release $(cksum <"$root/setup.cfg")"
    [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return

    local packages=(--editable ".${1:+[$1]}")
    [[ ${1:-} == rebase ]] || packages+=("vllm==$release")
    echo "Setting up $venv. The first time can take a few minutes." >&2
    if [[ ! -x $venv/bin/uv ]]; then
        require_python
        "$python" -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv
    fi
    (cd "$root" && "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" "${packages[@]}")
    # Every merged tree starts with the install's bytecode.
    [[ ${1:-} == rebase ]] || "$venv/bin/python" -m compileall -qq -j0 "$venv"/lib/*/site-packages/vllm || true
    echo "$wanted" >"$stamp"
}

# run_rebaser ARGUMENTS: run_overlay, with a Python that has the extra `rebase`.
run_rebaser() {
    require_python
    if ! "$python" -c 'import jedi, packaging, remotezip, unearth' 2>/dev/null; then
        ensure_venv rebase
        python=$venv/bin/python
    fi
    run_overlay "$python" "$@"
}
