# find_package(trt_deform) gives the target trt_deform::trt_deform. A program that links to it has
# the plugins in TensorRT's registry when it starts, and can include <trt_deform.h>.
# This file is installed as it is, in lib/cmake/trt_deform, and the whole folder may be moved.
get_filename_component(_trt_deform_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(trt_deform_LIBRARY "${_trt_deform_prefix}/lib/libtrt_deform.so")

if(NOT EXISTS "${trt_deform_LIBRARY}" OR NOT EXISTS "${_trt_deform_prefix}/include/trt_deform.h")
  set(trt_deform_FOUND FALSE)
  set(trt_deform_NOT_FOUND_MESSAGE "${_trt_deform_prefix} lacks lib/libtrt_deform.so or \
include/trt_deform.h. Write it again with `trt-deform plugins --install FOLDER`.")
elseif(NOT TARGET trt_deform::trt_deform)
  add_library(trt_deform::trt_deform SHARED IMPORTED)
  # Ubuntu's linker drops a library of which a program names no symbol. The flags and the path are
  # one item, so that CMake cannot reorder them.
  set_target_properties(trt_deform::trt_deform PROPERTIES
    IMPORTED_LOCATION "${trt_deform_LIBRARY}"
    IMPORTED_SONAME libtrt_deform.so
    INTERFACE_INCLUDE_DIRECTORIES "${_trt_deform_prefix}/include"
    INTERFACE_LINK_LIBRARIES
      "-Wl,--push-state,--no-as-needed \"${trt_deform_LIBRARY}\" -Wl,--pop-state")
endif()
unset(_trt_deform_prefix)
