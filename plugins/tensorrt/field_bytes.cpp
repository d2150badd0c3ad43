#include "field_bytes.h"

#include <cstring>

namespace trt_deform {

std::string encode_fields(const TdField* fields, int count) {
  std::string bytes;
  for (const TdField* field = fields; field < fields + count; ++field) {
    const int32_t header[] = {field->type, field->count};
    bytes.append(field->name, std::strlen(field->name) + 1);
    bytes.append(reinterpret_cast<const char*>(header), sizeof header);
    bytes.append(static_cast<const char*>(field->data), 4 * field->count);
  }
  return bytes;
}

std::vector<TdField> decode_fields(const void* bytes, size_t size) {
  std::vector<TdField> fields;
  const char* const end = static_cast<const char*>(bytes) + size;
  for (const char* name = static_cast<const char*>(bytes); name < end;) {
    int32_t header[2];
    const char* nul = static_cast<const char*>(std::memchr(name, 0, end - name));
    if (!nul || size_t(end - nul) < 1 + sizeof header) return {};
    std::memcpy(header, nul + 1, sizeof header);
    const char* data = nul + 1 + sizeof header;
    if (header[1] < 0 || header[1] > (end - data) / 4) return {};
    fields.push_back({name, header[0], header[1], data});
    name = data + 4 * header[1];
  }
  return fields;
}

}  // namespace trt_deform
