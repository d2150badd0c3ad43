#!/usr/bin/env bash
# Run the demo's model on a video in DeepStream, and print the frame rate.
#
#   jetson/deepstream/run.sh DEMO_FOLDER VIDEO
set -euo pipefail

usage="usage: run.sh DEMO_FOLDER VIDEO"
folder=$(dirname "$(realpath -e "${1:?$usage}/resnet18_dcn.engine")")
video=$(realpath -e "${2:?$usage}")

trt-deform plugins -o "$folder/libtrt_deform.so"
cp "$(dirname "$0")/nvinfer.txt" "$folder/"
gst-launch-1.0 -v filesrc location="$video" ! decodebin ! nvvideoconvert ! \
    'video/x-raw(memory:NVMM),format=NV12' ! mux.sink_0 \
    nvstreammux name=mux batch-size=1 width=1280 height=720 ! \
    nvinfer config-file-path="$folder/nvinfer.txt" ! \
    fpsdisplaysink video-sink=fakesink text-overlay=false sync=false
