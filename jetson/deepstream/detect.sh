#!/usr/bin/env bash
# Draw a whole detector's boxes on videos in DeepStream, and print the frame rate.
#
#   jetson/deepstream/detect.sh ENGINE SOURCE... [SINK]
#
# nvinfer feeds floats, so export with `--frame-type float32`. A SOURCE is a file or a URI, and
# they share the engine's batch. SINK shows the result, such as nv3dsink. The configuration is left
# in the folder ENGINE.deepstream.
set -euo pipefail

usage="usage: detect.sh ENGINE SOURCE... [SINK]"
here=$(dirname "$(realpath "$0")")
engine=$(realpath -e -- "${1:?$usage}")
folder=$engine.deepstream
: "${2:?$usage}"
shift
sink=fakesink
if (($# > 1)) && [[ ! -e ${!#} && ${!#} =~ ^[[:alnum:]]+sink($|\ ) ]]; then
    sink=${!#}
    set -- "${@:1:$#-1}"
fi

sources=() count=0 live=0
for source; do
    if [[ $source == *://* ]]; then
        sources+=(uridecodebin uri="$source")
        [[ $source != rtsp* ]] || live=1
    else
        source=$(realpath -e -- "$source")
        sources+=(filesrc location="$source" ! decodebin)
    fi
    sources+=(! nvvideoconvert ! 'video/x-raw(memory:NVMM),format=NV12' ! "mux.sink_$count")
    count=$((count + 1))
done
tiler=() columns=1
while ((columns * columns < count)); do columns=$((columns + 1)); done
if ((count > 1)); then
    tiler=(nvmultistreamtiler rows=$(((count + columns - 1) / columns)) columns="$columns" !)
fi

scaling=$("${PYTHON:-python3}" "$here/../configure.py" deepstream "$engine" "$folder")
trt-deform plugins -o "$folder/libtrt_deform.so"
g++ -O2 -shared -fPIC "$here/parse_boxes.cpp" -o "$folder/libparse_boxes.so" \
    -I"${DEEPSTREAM:-/opt/nvidia/deepstream/deepstream}/sources/includes" \
    -I"${CUDA_HOME:-/usr/local/cuda}/include" \
    -L"$folder" -Wl,--no-as-needed -ltrt_deform -Wl,-rpath,"\$ORIGIN"
read -ra scaling <<<"$scaling"
# After 40 ms a batch goes as it is, so that a source that has ended or stalled holds up no other.
gst-launch-1.0 -v "${sources[@]}" \
    nvstreammux name=mux batch-size="$count" batched-push-timeout=40000 live-source="$live" \
    "${scaling[@]}" ! \
    nvinfer config-file-path="$folder/nvinfer.txt" ! "${tiler[@]}" nvvideoconvert ! nvdsosd ! \
    fpsdisplaysink video-sink="$sink" text-overlay=false sync=false
