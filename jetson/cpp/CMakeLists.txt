# Copy this folder anywhere, and then:
#
#   trt-deform plugins --install ~/trt_deform
#   mkdir build && cd build && cmake .. -DCMAKE_PREFIX_PATH=$HOME/trt_deform && make
cmake_minimum_required(VERSION 3.10)
project(detect LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 14 CACHE STRING "")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(trt_deform REQUIRED)

# TensorRT has no CMake package, and CMake finds CUDA's only from 3.17. These are JetPack's places.
find_path(TENSORRT_INCLUDE_DIR NvInfer.h)
find_library(TENSORRT_LIBRARY nvinfer)
find_path(CUDA_INCLUDE_DIR cuda_runtime_api.h
  HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
find_library(CUDA_LIBRARY NAMES cudart cudart_static
  HINTS ${CUDA_INCLUDE_DIR}/.. PATH_SUFFIXES lib64 lib)

add_executable(detect detect.cpp)
target_include_directories(detect SYSTEM PRIVATE ${TENSORRT_INCLUDE_DIR} ${CUDA_INCLUDE_DIR})
target_link_libraries(detect PRIVATE
  trt_deform::trt_deform ${TENSORRT_LIBRARY} ${CUDA_LIBRARY} dl rt pthread)
