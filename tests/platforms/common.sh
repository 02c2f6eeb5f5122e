# Shared by windows.sh and arm.sh, which set `work` first and run from the root of the clone.
set -euo pipefail
mkdir -p "$work"
work=$(realpath "$work")

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

# Builds a wheel from the working tree as a clone without symbolic links has it, and installs it with the tests'
# packages for another platform. The tests are copied too, so that they cannot import ppl from the tree.
install_for() {
    [ -x "$work/tools/bin/uv" ] || { "${PYTHON:-python3}" -m venv "$work/tools" && "$work/tools/bin/pip" install --quiet uv; }
    rm -rf "$work/source" "$work/wheel" "$work/run"
    mkdir "$work/source" "$work/run"
    git ls-files -z --cached --others --exclude-standard | tar --null --files-from=- --create | tar --extract -C "$work/source"
    find "$work/source" -type l -exec sh -c 'target=$(readlink "$1"); rm "$1"; printf %s "$target" > "$1"' sh {} \;
    "$work/tools/bin/pip" wheel --quiet --no-deps --wheel-dir "$work/wheel" "$work/source"
    "$work/tools/bin/uv" pip install --quiet --target "$work/site" --python "$work/tools/bin/python" --python-version "$1" \
        --python-platform "$2" --only-binary :all: --reinstall-package ppl-mcmc "$(echo "$work"/wheel/*.whl)[test]"
    cp -r "$work"/source/{tests,docs,examples,README.md,pyproject.toml} "$work/run"
    cd "$work/run"
    export NUMBA_CACHE_DIR=../numba-cache
    unset PYTHONDONTWRITEBYTECODE OPENBLAS_CORETYPE
}
