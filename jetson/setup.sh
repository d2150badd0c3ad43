#!/usr/bin/env bash
# Take a stock JetPack 5.1, 6 or 7 to a passing `trt-deform doctor`, with all that `run`, `eval`
# and video.py need. PyTorch is not installed.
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

apt_install() {
    as_root apt-get update
    as_root apt-get install -y "$@"
}

pattern='R([0-9]+) \(release\), REVISION: ([0-9]+)'
[[ -f $release_file && $(<"$release_file") =~ $pattern ]] ||
    fail "This is not a Jetson: $release_file names no release." \
        "Elsewhere, run \`pip install '.[tensorrt,eval,video]'\` in the checkout."
major=${BASH_REMATCH[1]} minor=${BASH_REMATCH[2]}
((major >= 34)) || fail "Jetson Linux $major.$minor is JetPack 4 or older." \
    "On JetPack 4.6.1 and later 4.6, use jetson/jetpack4/build.sh."
((major * 100 + minor >= 3502)) ||
    fail "Jetson Linux $major.$minor is JetPack 5.0, whose TensorRT is older than 8.5." \
        "Upgrade the board to JetPack 5.1 or later."

wanted=(build-essential cmake python3-dev python3-venv python3-numpy)
# video.py takes NV12 from GStreamer.
wanted+=(python3-gi gir1.2-gst-plugins-base-1.0 gstreamer1.0-plugins-{base,good,bad})
missing=()
for package in "${wanted[@]}" libnvinfer-dev python3-libnvinfer; do
    status=$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) || true
    [[ $status == installed ]] || missing+=("$package")
done
# A board flashed with Jetson Linux alone has no CUDA toolkit.
[[ -x $cuda/bin/nvcc ]] || missing+=(nvidia-jetpack)
# video.py draws with OpenCV. JetPack's suits its numpy.
"$python" -c 'import cv2' &>/dev/null || missing+=(nvidia-opencv)
if ((${#missing[@]})); then apt_install "${missing[@]}"; fi
# TensorRT links to this, but some JetPack 6 images leave it out. Only an installed TensorRT tells.
if [[ $("$python" -c 'import tensorrt' 2>&1) == *libnvdla_compiler* ]]; then
    apt_install nvidia-l4t-dla-compiler
fi

"$python" -m venv --system-site-packages "$venv"
install() { "$venv/bin/python" -m pip install "$@"; }
# setuptools prefers any copy of its dependencies that it can see to those that it carries, and
# fails with Ubuntu's, such as importlib-metadata 1.5. New ones here come before those.
install --upgrade pip setuptools wheel packaging importlib-metadata more-itertools

# JetPack's OpenCV was compiled against JetPack's numpy, so that must stay.
numpy=numpy==$("$python" -c 'import numpy; print(numpy.__version__)')
# Built in isolation, pycuda would be compiled against a newer numpy and then fail to import.
PATH=$cuda/bin:$PATH CUDA_ROOT=$cuda install --no-build-isolation "$numpy" pycuda
install "$numpy" "${checkout}[eval,video]"

"$venv/bin/trt-deform" doctor
echo "To use it, run: source $venv/bin/activate"
