#!/usr/bin/env bash
# Take a stock JetPack 5, 6 or 7 to a passing `trt-deform doctor`. PyTorch is not installed.
#
#   jetson/setup.sh [VENV]    the virtual environment to make; by default .venv in the checkout
set -euo pipefail

checkout=$(dirname "$(dirname "$(realpath "$0")")")
venv=$(realpath -m "${1:-$checkout/.venv}")
python=${PYTHON:-/usr/bin/python3} # JetPack's TensorRT bindings are for this Python only
cuda=${CUDA_HOME:-/usr/local/cuda}
release_file=${L4T_RELEASE_FILE:-/etc/nv_tegra_release}

fail() {
    printf 'Error: %s\nRemedy: %s\n' "$1" "$2" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

release=$(sed -n 's/^# R\([0-9]*\) (release).*/\1/p' "$release_file" 2>/dev/null) || true
[[ $release ]] || fail "This is not a Jetson: $release_file names no release." \
    "Elsewhere, run \`pip install '.[tensorrt,images]'\` in the checkout."
((release >= 35)) || fail "Jetson Linux $release is older than JetPack 5.1." \
    "On JetPack 4.6, use jetson/jetpack4/build.sh."

wanted=(build-essential cmake python3-dev python3-venv python3-numpy python3-pil)
missing=()
for package in "${wanted[@]}" libnvinfer-dev python3-libnvinfer; do
    status=$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) || true
    [[ $status == installed ]] || missing+=("$package")
done
# A board flashed with Jetson Linux alone has no CUDA toolkit.
[[ -x $cuda/bin/nvcc ]] || missing+=(nvidia-jetpack)
# TensorRT links to this, but some JetPack 6 images leave it out.
if [[ $("$python" -c 'import tensorrt' 2>&1) == *libnvdla_compiler* ]]; then
    missing+=(nvidia-l4t-dla-compiler)
fi
if ((${#missing[@]})); then
    as_root apt-get update
    as_root apt-get install -y "${missing[@]}"
fi

"$python" -m venv --system-site-packages "$venv"
install() { "$venv/bin/python" -m pip install "$@"; }
install --upgrade pip setuptools wheel packaging

# JetPack's OpenCV was compiled against JetPack's numpy, so that must stay.
numpy=numpy==$("$python" -c 'import numpy; print(numpy.__version__)')
# Built in isolation, pycuda would be compiled against a newer numpy and then fail to import.
PATH=$cuda/bin:$PATH CUDA_ROOT=$cuda install --no-build-isolation "$numpy" pycuda
install "$numpy" "${checkout}[images]"

"$venv/bin/trt-deform" doctor
echo "To use it, run: source $venv/bin/activate"
