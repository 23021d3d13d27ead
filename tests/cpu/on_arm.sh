#!/bin/bash
# Runs pytest on an emulated Arm CPU, from Debian 12 on x86-64 with qemu-user installed. LLVM is slow there, so choose
# tests:   tests/cpu/on_arm.sh tests/cpu/test_kernels.py -k neon_dot
# QEMU_CPU=cortex-a72 gives a CPU without the dot product.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
arm=${TMPDIR:-/tmp}/anygemm-arm

if [ ! -e "$arm/ready" ]; then
    mkdir -p "$arm"/{lists/partial,cache,debs,root}
    apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::State::Lists="$arm/lists" -oDir::Cache="$arm/cache")
    "${apt[@]}" update
    (cd "$arm/debs" && "${apt[@]}" download python3.11-minimal libpython3.11-{minimal,stdlib} \
        libc6 libgcc-s1 libstdc++6 zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5 libuuid1)
    for package in "$arm"/debs/*.deb; do dpkg -x "$package" "$arm/root"; done
    python3 -m pip install -q --target "$arm/site" --only-binary=:all: --python-version 3.11 \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
        numpy llvmlite 'ml_dtypes<0.7' threadpoolctl platformdirs pytest pytest-timeout hypothesis mpmath
    touch "$arm/ready"
fi

export PYTHONHOME=$arm/root/usr PYTHONPATH=$arm/site:$project/src QEMU_CPU=${QEMU_CPU:-neoverse-n1}
unset OPENBLAS_CORETYPE
exec qemu-aarch64 -L "$arm/root" "$arm/root/usr/bin/python3.11" -m pytest "$@"
