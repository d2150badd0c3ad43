#!/usr/bin/env bash
# Serve the demo's model with Triton Inference Server, to this machine only.
#
#   jetson/triton/serve.sh DEMO_FOLDER [TRITONSERVER_OPTION...]
#
# Build the engine and run this where Triton runs, so that all three use the same TensorRT.
set -euo pipefail

engine=$(realpath -e "${1:?usage: serve.sh DEMO_FOLDER [OPTION...]}/resnet18_dcn.engine")
shift
folder=$(dirname "$engine")

trt-deform plugins -o "$folder/libtrt_deform.so"
cp -r "$(dirname "$0")/models" "$folder/"
install -D -m 644 "$engine" "$folder/models/resnet18_dcn/1/model.plan"
exec tritonserver --model-repository="$folder/models" \
    --backend-config="tensorrt,plugins=$folder/libtrt_deform.so" \
    --http-address=127.0.0.1 --grpc-address=127.0.0.1 --allow-metrics=false "$@"
