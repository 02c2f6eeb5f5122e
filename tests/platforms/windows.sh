#!/usr/bin/env bash
# Runs tests under Wine, on x86-64 Debian with micromamba. Arguments go to pytest; the default is windows.txt.
# Wine 8 cannot import polars, so the tests that use it are left out.
work=${WORK:-.venv-windows}
. tests/platforms/common.sh

command -v wine > /dev/null || { as_root apt-get update -qq && as_root apt-get install -qq --yes --no-install-recommends wine wine64; }
export WINEPREFIX=$work/wine WINEDEBUG=-all
export WINEDLLOVERRIDES="ucrtbase=n,b;msvcp140=n,b;vcruntime140=n,b;vcomp140=n,b"  # Microsoft's C library, not Wine's.
trap 'wineserver --kill || true' EXIT
if [ ! -e "$work/ready" ]; then
    micromamba create --quiet --yes --platform win-64 --prefix "$work/python" --channel conda-forge python=3.12
    rm "$work/python/DLLs/_wmi.pyd"  # It crashes Wine 8.
    wine winecfg -v win10
    touch "$work/ready"
fi

install_for 3.12 x86_64-pc-windows-msvc
echo 'import _winapi; del _winapi.CopyFile2  # Wine 8 lacks it.' > "$work/site/sitecustomize.py"
[ $# -gt 0 ] || set -- @tests/platforms/windows.txt -n auto
# Through pipes, since Wine cannot hand every kind of standard stream to Python.
true | PYTHONPATH="Z:${work//\//\\}\\site" wine "$work/python/python.exe" -m pytest -q "$@" 2>&1 | cat
