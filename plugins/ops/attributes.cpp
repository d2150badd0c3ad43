#include "attributes.h"

#include <algorithm>
#include <cstring>

#include "error.h"

namespace trt_deform {
namespace {

constexpr int kLongestList = 1024;
constexpr char kRemedy[] =
    ".\nCorrect the node as docs/plugins.md describes, or export the model again.";

double read(const TdField& field, int i) {
  int32_t integer;
  float real;
  const char* from = static_cast<const char*>(field.data) + 4 * i;
  std::memcpy(&integer, from, 4);
  std::memcpy(&real, from, 4);
  return field.type == TD_FLOAT ? double{real} : integer;
}

std::vector<double> read_all(const FieldSpec& spec, const TdField& field) {
  require(field.type == TD_INT32 || field.type == spec.type, "Attribute ", spec.name, " must hold ",
          spec.type == TD_FLOAT ? "a float" : "integers", kRemedy);
  require(field.count <= kLongestList, "Attribute ", spec.name, " has ", field.count, " values",
          kRemedy);
  require(spec.fallback.empty() || field.count == int(spec.fallback.size()), "Attribute ",
          spec.name, ": expected ", spec.fallback.size(), " values, got ", field.count, kRemedy);
  std::vector<double> values;
  for (int i = 0; i < field.count; ++i) {
    values.push_back(read(field, i));
    require(values[i] >= spec.least && values[i] <= spec.most, "Attribute ", spec.name,
            ": expected ", spec.least, " to ", spec.most, ", got ", values[i], kRemedy);
  }
  return values;
}

int32_t to_word(TdType type, double value) {
  if (type == TD_INT32) return static_cast<int32_t>(value);
  const float real = static_cast<float>(value);
  int32_t word;
  std::memcpy(&word, &real, 4);
  return word;
}

}  // namespace

Attributes::Attributes(const Schema& schema, const TdField* fields, int count) {
  for (const FieldSpec& spec : schema) {
    const TdField* given = std::find_if(fields, fields + count, [&](const TdField& field) {
      return field.name && field.data && field.count > 0 && std::strcmp(field.name, spec.name) == 0;
    });
    const std::vector<double> values =
        given == fields + count ? spec.fallback : read_all(spec, *given);
    require(!values.empty(), "Attribute ", spec.name, " is missing", kRemedy);
    Value& value = values_[spec.name];
    value.type = spec.type;
    for (const double number : values) value.words.push_back(to_word(spec.type, number));
  }
}

float Attributes::real(const std::string& name, int index) const {
  float real;
  std::memcpy(&real, &integers(name).at(index), 4);
  return real;
}

std::vector<TdField> Attributes::fields() const {
  std::vector<TdField> fields;
  for (const auto& entry : values_) {
    const Value& value = entry.second;
    fields.push_back(
        {entry.first.c_str(), value.type, int32_t(value.words.size()), value.words.data()});
  }
  return fields;
}

}  // namespace trt_deform
