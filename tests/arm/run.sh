#!/usr/bin/env bash
# Reproduces the stored digests of the tiny models on an emulated Arm processor. It needs Debian's qemu-user-static.
# Arguments: a folder for the Arm programs, and the names of the cases in tests/support/exact_cases.py.
set -euo pipefail
root=$(realpath --canonicalize-missing "$1")
shift
cd "$(dirname "$0")/../.."
python=.venv/bin/python

# apt gets a state of its own, so the system's packages stay as they are.
install_python() {
    mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"
    touch "$root/apt/status"
    local apt=(apt-get --quiet=2 -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
        -o "Dir::State=$root/apt" -o "Dir::State::status=$root/apt/status" -o "Dir::Cache=$root/apt")
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends python3.11 libstdc++6
    for package in "$root"/apt/archives/*.deb; do
        dpkg-deb --extract "$package" "$root/system"
    done
}

# torch 2.9.1 has no CUDA in its wheel for Arm. pip would still fetch the CUDA packages that it needs on x86.
install_packages() {
    local pip=("$python" -m pip install --quiet --target "$root/packages" --only-binary :all: --python-version 3.11
        --platform manylinux_2_28_aarch64 --platform manylinux_2_17_aarch64 --platform manylinux2014_aarch64)
    "${pip[@]}" "$(pinned diffusers)" "$(pinned transformers)" ftfy fsspec jinja2 lazy-loader networkx pillow pluggy \
        psutil pydantic-settings rich sympy
    "${pip[@]}" --no-deps torch==2.9.1 "$(pinned accelerate)" "$(pinned peft)"
}

pinned() {
    $python -m pip freeze | grep --ignore-case "^$1=="
}

[ -d "$root/system" ] || install_python
[ -d "$root/packages" ] || install_packages
$python -m pip install --quiet --no-deps --upgrade --target "$root/project" .

PYTHONPATH="$root/project:$root/packages:tests" USE_HUB_KERNELS=0 \
    qemu-aarch64-static -cpu neoverse-n1 -L "$root/system" "$root/system/usr/bin/python3.11" \
    -m support.exact_cases "$root/models" '{"tuned": false}' "$@"
