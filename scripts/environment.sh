# Sourced by the other scripts. Sets `root`, `python` and `extra`, and defines the functions that fill .venv.
# PYTHON chooses the interpreter for a new .venv, and AIOGPU_EXTRA overrides the extra.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$root/.venv/bin/python

fitting_extra() {
    # CUDA 13 needs driver 580 and has dropped the GPUs before Turing. With CUDA 12, aiogpu needs driver 550.
    { nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null || true; } | awk -F '[., ]+' '
        /^[0-9]+\./ { driver = $1; if (10 * $(NF - 1) + $NF < 75) before_turing = 1 }
        END { print (driver >= 580 && !before_turing ? "cu13" : driver >= 550 ? "cu12" : "cpu") }'
}
extra=${AIOGPU_EXTRA:-$(fitting_extra)}

make_venv() {
    local base=${PYTHON:-python3}
    if ! "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "aiogpu needs Python 3.11 or later: set PYTHON to one" >&2
        return 1
    fi
    "$base" -m venv "$root/.venv"
}

pip_install() {
    "$python" -m pip install --quiet --disable-pip-version-check --constraint "$root/constraints.txt" "$@"
}

# Installs the package, editable, and the dependency groups that the arguments name. A repeat needs no network.
install_package() {
    local stamp group groups=()
    stamp=$root/.venv/.installed-$(echo "$root $extra $*" | cat - "$root"/{pyproject.toml,constraints.txt} | cksum | tr ' ' -)
    [[ -e $stamp ]] && return
    [[ -x $root/.venv/bin/pip ]] || make_venv
    echo "Installing aiogpu[$extra] in $root/.venv" >&2
    for group; do groups+=(--group "$root/pyproject.toml:$group"); done
    pip_install 'pip>=25.1' # the first to know dependency groups
    pip_install --editable "${root}[$extra]" "${groups[@]}"
    touch "$stamp"
}

install_development_tools() {
    if [[ $extra == cpu ]]; then install_package dev nvrtc; else install_package dev; fi
}
