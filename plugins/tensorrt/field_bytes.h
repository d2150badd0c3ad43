// Stored fields as bytes, for IPluginV2, which serialises itself.
#pragma once

#include <string>
#include <vector>

#include "ops/trt_deform.h"

namespace trt_deform {

// For each field: its name and a NUL, its type and count as int32, then its values.
std::string encode_fields(const TdField* fields, int count);

// Views into `bytes`. Damaged bytes give no fields, which td_create then refuses.
std::vector<TdField> decode_fields(const void* bytes, size_t size);

}  // namespace trt_deform
