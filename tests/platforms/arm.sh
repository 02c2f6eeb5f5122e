#!/usr/bin/env bash
# Runs tests on 64-bit Arm under QEMU, on Debian 12. Arguments go to pytest; the default is arm.txt.
work=${WORK:-.venv-arm}
. tests/platforms/common.sh

if [ ! -e "$work/ready" ]; then
    # apt keeps these lists apart from the system's, and the packages are only unpacked.
    mkdir -p "$work"/apt/{lists/partial,debs}
    apt=(apt-get -qq -o Dir::State::Lists="$work/apt/lists" -o Dir::Cache="$work/apt" -o APT::Sandbox::User="$(id -un)"
         -o APT::Architectures::="$(dpkg --print-architecture)" -o APT::Architectures::=arm64)
    "${apt[@]}" update
    (cd "$work/apt/debs" && "${apt[@]}" download qemu-user-static {python3.11-minimal,libpython3.11-minimal,libpython3.11-stdlib}:arm64 \
        {libc6,libgcc-s1,libstdc++6,libgomp1,zlib1g,libexpat1,libssl3,libffi8,libbz2-1.0,liblzma5,libsqlite3-0,libuuid1,libcrypt1}:arm64)
    for package in "$work"/apt/debs/*.deb; do dpkg --extract "$package" "$work/root"; done
    touch "$work/ready"
fi

install_for 3.11 aarch64-manylinux_2_28
[ $# -gt 0 ] || set -- @tests/platforms/arm.txt
PYTHONHOME=$work/root/usr PYTHONPATH=$work/site "$work/root/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 -L "$work/root" \
    "$work/root/usr/bin/python3.11" -m pytest -q --timeout=0 "$@"
