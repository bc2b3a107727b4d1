#!/usr/bin/env bash
# Runs the kernel and architecture tests on an emulated Arm processor. Needs micromamba, uv and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/.."

root="${1:-$(mktemp -d)/arm}"
if [ ! -d "$root" ]; then
    CONDA_OVERRIDE_GLIBC=2.28 micromamba create -qy -p "$root" -c conda-forge --platform linux-aarch64 --no-pyc \
        python=3.12 sysroot_linux-aarch64=2.28 libstdcxx
    uv pip install -q --target "$root/packages" --python-version 3.12 --python-platform aarch64-manylinux_2_28 \
        -r pyproject.toml --extra test
fi
system="$root/aarch64-conda-linux-gnu/sysroot"
arm=(qemu-aarch64 -cpu neoverse-n1 -L "$system" -E "LD_LIBRARY_PATH=$root/lib"
    -E "PYTHONPATH=$root/packages" "$root/bin/python3.12")
"${arm[@]}" -c "from llmtop.engine.kernels.codegen.target import host_target; assert host_target().name == 'neon-dotprod'"
"${arm[@]}" -m pytest -q tests/engine/inference/kernels tests/engine/inference/architectures
