#!/usr/bin/env bash
# Draw a whole detector's boxes on a video in DeepStream, and print the frame rate.
#
#   jetson/deepstream/detect.sh ENGINE VIDEO [SINK]
#
# nvinfer feeds floats, so export with `--frame-type float32`. SINK shows the result, such as
# nv3dsink. The configuration is left in the folder ENGINE.deepstream.
set -euo pipefail

usage="usage: detect.sh ENGINE VIDEO [SINK]"
here=$(dirname "$(realpath "$0")")
engine=$(realpath -e -- "${1:?$usage}")
video=$(realpath -e -- "${2:?$usage}")
folder=$engine.deepstream

size=$("${PYTHON:-python3}" "$here/../configure.py" deepstream "$engine" "$folder")
trt-deform plugins -o "$folder/libtrt_deform.so"
g++ -O2 -shared -fPIC "$here/parse_boxes.cpp" -o "$folder/libparse_boxes.so" \
    -I"${DEEPSTREAM:-/opt/nvidia/deepstream/deepstream}/sources/includes" \
    -I"${CUDA_HOME:-/usr/local/cuda}/include" \
    -L"$folder" -Wl,--no-as-needed -ltrt_deform -Wl,-rpath,"\$ORIGIN"
gst-launch-1.0 -v filesrc location="$video" ! decodebin ! nvvideoconvert ! \
    'video/x-raw(memory:NVMM),format=NV12' ! mux.sink_0 \
    nvstreammux name=mux batch-size=1 height="${size%x*}" width="${size#*x}" ! \
    nvinfer config-file-path="$folder/nvinfer.txt" ! nvvideoconvert ! nvdsosd ! \
    fpsdisplaysink video-sink="${3:-fakesink}" text-overlay=false sync=false
