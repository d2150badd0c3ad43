// An operator's attributes, checked against its schema.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "trt_deform.h"

namespace trt_deform {

struct FieldSpec {
  const char* name;
  TdType type;
  std::vector<double> fallback;  // also gives the count; empty for a required list of any length
  double least, most;
};

using Schema = std::vector<FieldSpec>;

class Attributes {
 public:
  // A field with no data counts as absent, which is how some of TensorRT's parsers pass one.
  Attributes(const Schema& schema, const TdField* fields, int count);

  const std::vector<int32_t>& integers(const std::string& name) const {
    return values_.at(name).words;
  }
  int integer(const std::string& name) const { return integers(name).front(); }
  float real(const std::string& name, int index = 0) const;

  // Views that last as long as this object.
  std::vector<TdField> fields() const;

 private:
  struct Value {
    TdType type;
    std::vector<int32_t> words;  // a float is kept as its bits
  };
  std::map<std::string, Value> values_;
};

}  // namespace trt_deform
