#!/usr/bin/env bash
# On JetPack 4.6 (Nano, TX2), compile the plugins with CMake and build an engine with trtexec.
#
#   jetson/jetpack4/build.sh MODEL.onnx [--batch N] [TRTEXEC_OPTION...]
#
# Export the model with `--target jetpack4`. The engine and the library are written beside it.
# A whole detector is built for the frames that it was exported for, unless shapes are given, and
# for 1 to N of them if its batch is dynamic.
set -euo pipefail

onnx=$(realpath -e "${1:?usage: build.sh MODEL.onnx [--batch N] [TRTEXEC_OPTION...]}")
shift
batch=
if [[ ${1:-} == --batch ]]; then
    batch=${2:?--batch needs a number}
    shift 2
fi
here=$(dirname "$(realpath "$0")")
checkout=$(realpath "$here/../..")
trtexec=$(command -v trtexec || echo /usr/src/tensorrt/bin/trtexec)
engine=${onnx%.onnx}.engine
description=$engine.detector.json
library=$(dirname "$onnx")/libtrt_deform.so

if ! command -v cmake >/dev/null || [[ ! -x $trtexec ]]; then
    printf 'Error: %s\nRemedy: %s\n' "cmake or trtexec was not found." \
        "Run \`sudo apt install cmake nvidia-jetpack\`." >&2
    exit 1
fi

# The exporter gives names that start with fp32/ to the nodes for which FP16 is not enough.
if [[ " $* " == *" --fp16 "* || " $* " == *" --best "* ]] && grep -qaF fp32/ "$onnx"; then
    printf 'Error: %s\nRemedy: %s\n' \
        "$onnx has nodes that must stay FP32, and TensorRT 8.2's trtexec cannot keep them so." \
        "Build it without --fp16 and --best." >&2
    exit 1
fi

trap 'rm -f "$library.$$" "$engine.$$" "$description.$$"' EXIT
runner=infer.py shapes=
if grep -qaF trt_deform.detector "$onnx"; then
    runner=detect.py
    shapes=$("${PYTHON:-python3}" "$here/describe.py" "$onnx" "$description.$$" "$batch")
    [[ ! " $*" =~ \ --((min|opt|max)S|s)hapes= ]] || shapes=
fi
if [[ $batch && ! $shapes ]]; then
    printf 'Error: %s\nRemedy: %s\n' "--batch is for a whole detector that is given no shapes." \
        "Leave it out, and put the batch in --minShapes, --optShapes and --maxShapes." >&2
    exit 1
fi

build=${BUILD_DIR:-$checkout/build/jetpack4}
mkdir -p "$build"
# CMake finds nvcc, TensorRT and the board's architecture. More jobs would exhaust a Nano's memory.
(cd "$build" && cmake "$checkout/plugins" && cmake --build . -- -j2)

cp "$build/libtrt_deform.so" "$library.$$"
mv "$library.$$" "$library"
# cuDNN and cuBLAS would cost the board hundreds of megabytes at run time.
# shellcheck disable=SC2086 # $shapes is several options, or none
"$trtexec" --onnx="$onnx" --saveEngine="$engine.$$" --plugins="$library" --workspace=512 \
    --tacticSources=-CUDNN,-CUBLAS,-CUBLAS_LT $shapes "$@"
mv "$engine.$$" "$engine"
if [[ $runner == detect.py ]]; then mv "$description.$$" "$description"; fi
echo "Built $engine. Run it with $here/$runner."
