#!/usr/bin/env bash
# Serve a whole detector or the demo's model with Triton Inference Server, to this machine only.
#
#   jetson/triton/serve.sh ENGINE [TRITONSERVER_OPTION...]
#   jetson/triton/serve.sh DEMO_FOLDER [TRITONSERVER_OPTION...]
#
# Build the engine and run this where Triton runs, so that all three use the same TensorRT.
set -euo pipefail

given=${1:?usage: serve.sh DEMO_FOLDER|ENGINE [OPTION...]}
shift
if [[ -f $given ]]; then
    engine=$(realpath -e -- "$given")
    folder=$engine.triton
    "${PYTHON:-python3}" "$(dirname "$0")/../configure.py" triton "$engine" "$folder"
else
    engine=$(realpath -e "$given/resnet18_dcn.engine")
    folder=$(dirname "$engine")
    cp -r "$(dirname "$0")/models" "$folder/"
    install -D -m 644 "$engine" "$folder/models/resnet18_dcn/1/model.plan"
fi

trt-deform plugins -o "$folder/libtrt_deform.so"
exec tritonserver --model-repository="$folder/models" \
    --backend-config="tensorrt,plugins=$folder/libtrt_deform.so" \
    --http-address=127.0.0.1 --grpc-address=127.0.0.1 --allow-metrics=false "$@"
