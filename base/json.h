// JSON from users' files, within the limits on size and nesting.
#pragma once

#include "base/basics.h"

namespace maskforge {

// The accessors refuse a value of another kind, and name it by its key.
class JsonValue {
 public:
  enum class Kind { null, boolean, integer, real, string, array, object };

  // Takes comments, and UTF-8 or UTF-16 with a byte-order mark.
  // Refuses a key that an object has twice.
  static JsonValue parse(std::string_view text);

  Kind kind() const { return kind_; }
  const std::string& key() const { return key_; }  // in an array, the array's

  bool boolean() const;
  i64 integer(i64 min, i64 max) const;
  const std::string& string() const;
  const std::vector<JsonValue>& items() const;
  const std::vector<JsonValue>& members() const;  // in the file's order

  const JsonValue* find(std::string_view key) const;
  const JsonValue& at(std::string_view key) const;

  // Says that this value is not the `expected` thing.
  [[noreturn]] void reject(std::string_view expected) const;

 private:
  class Builder;

  Kind kind_ = Kind::null;
  i64 integer_ = 0;
  std::string key_;
  std::string text_;
  std::vector<JsonValue> children_;
};

bool is_utf8(std::string_view text);

// Refuses a layer's name that JSON could not hold. Called where a new name enters.
void check_name(std::string_view name);

}  // namespace maskforge
