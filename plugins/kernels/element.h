// The types that a tensor's elements can have, and the one way from such a type to a kernel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

struct __half;

namespace trt_deform {

// One byte, since problems are kernel arguments. Having a name here gives a type no kernel.
enum class Element : uint8_t { kFloat, kHalf, kInt8, kInt32 };

struct ElementInfo {
  int bytes;
  const char* name;
};

constexpr ElementInfo kElementInfo[] = {{4, "FP32"}, {2, "FP16"}, {1, "INT8"}, {4, "INT32"}};

constexpr int element_bytes(Element type) { return kElementInfo[int(type)].bytes; }
constexpr const char* element_name(Element type) { return kElementInfo[int(type)].name; }

constexpr int kPlaneChannels = 32;  // of CHW32

// The number of channels in a vector, which is one 16-byte load.
constexpr int vector_width(Element type) { return 16 / element_bytes(type); }

template <class T>
struct ElementOf;
template <>
struct ElementOf<float> {
  static constexpr Element kValue = Element::kFloat;
};
template <>
struct ElementOf<__half> {
  static constexpr Element kValue = Element::kHalf;
};
template <>
struct ElementOf<int8_t> {
  static constexpr Element kValue = Element::kInt8;
};

// The C++ types for which a kernel is compiled.
template <class... Types>
class ElementTypes {
 public:
  static bool has(Element type) { return position(type) < sizeof...(Types); }

  // family.kernel<T>() for the T of `type`, or null, which launch_kernel refuses, if there is none.
  template <class Family>
  static auto kernel(Element type, const Family& family) {
    const auto kernels = {family.template kernel<Types>()...};
    return has(type) ? kernels.begin()[position(type)] : nullptr;
  }

 private:
  static size_t position(Element type) {
    const Element known[] = {ElementOf<Types>::kValue...};
    size_t i = 0;
    while (i < sizeof...(Types) && known[i] != type) ++i;
    return i;
  }
};

using RealTypes = ElementTypes<float, __half>;

}  // namespace trt_deform
