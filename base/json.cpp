#include "base/json.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/limits.h"
#include "base/text_decoder.h"

namespace maskforge {

// The library's own tree would keep the last of two equal keys, and has no limits.
class JsonValue::Builder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit Builder(std::string_view text) : text_(text) {}

  JsonValue root;

  bool null() override { return add(Kind::null); }
  bool boolean(bool value) override { return add(Kind::boolean, value ? 1 : 0); }
  bool number_integer(i64 value) override { return add(Kind::integer, value); }
  bool number_unsigned(u64 value) override {
    const auto whole = static_cast<i64>(value);
    return whole >= 0 ? add(Kind::integer, whole) : add(Kind::real, 0, std::to_string(value));
  }
  // JSON has one kind of number, and many programs write 16 as 16.0.
  bool number_float(double value, const std::string& text) override {
    const bool whole = std::abs(value) < 0x1p53 && value == std::floor(value);
    return whole ? add(Kind::integer, static_cast<i64>(value)) : add(Kind::real, 0, text);
  }
  bool string(std::string& text) override { return add(Kind::string, 0, text); }
  bool binary(binary_t& /*bytes*/) override { return false; }
  bool start_array(std::size_t /*size*/) override { return add(Kind::array); }
  bool start_object(std::size_t /*size*/) override { return add(Kind::object); }

  bool key(std::string& text) override {
    key_ = text;
    return true;
  }

  bool end_array() override {
    open_.pop_back();
    return true;
  }

  bool end_object() override {
    std::vector<std::string_view> keys;
    for (const JsonValue& member : open_.back()->children_) keys.push_back(member.key_);
    std::ranges::sort(keys);
    const auto twice = std::ranges::adjacent_find(keys);
    if (twice != keys.end()) refuse("the key {} appears twice", excerpt(*twice));
    return end_array();
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    if (text_.find('\0') != std::string::npos) refuse("the JSON has zero bytes; save it as UTF-8");
    constexpr std::size_t kLongest = 200;
    const std::string_view message = error.what();
    const std::string_view read = text_.substr(0, position);
    const std::size_t last = read.substr(0, read.size() - 1).find_last_not_of(" \t\r\n");
    const bool after_comma = (read.ends_with(']') || read.ends_with('}')) &&
                             last != std::string_view::npos && read[last] == ',';
    refuse("bad JSON: {}{}", printable(message.substr(message.find("] ") + 2, kLongest)),
           after_comma ? "; remove the comma after the last item" : "");
  }

 private:
  bool add(Kind kind, i64 integer = 0, const std::string& text = {}) {
    if (++count_ > kMaxJsonValues) refuse("the JSON has more than {} values", kMaxJsonValues);
    JsonValue& value = open_.empty() ? root : open_.back()->children_.emplace_back();
    value.kind_ = kind;
    value.integer_ = integer;
    value.text_ = text;
    if (!open_.empty()) {
      // An item's key is only ever shown, so a long one need not be copied whole.
      constexpr std::size_t kShown = 15;
      value.key_ =
          open_.back()->kind_ == Kind::object ? key_ : open_.back()->key_.substr(0, kShown);
    }
    if (kind != Kind::array && kind != Kind::object) return true;
    open_.push_back(&value);
    if (std::ssize(open_) > kMaxJsonDepth) refuse("the JSON is nested over {} deep", kMaxJsonDepth);
    return true;
  }

  std::string_view text_;
  std::vector<JsonValue*> open_;
  std::string key_;
  i64 count_ = 0;
};

JsonValue JsonValue::parse(std::string_view text) {
  if (std::ssize(text) > kMaxJsonBytes) {
    refuse("{} bytes of JSON are over the limit of {}", text.size(), kMaxJsonBytes);
  }
  const std::string decoded = decode_text(text, marked_encoding(text));
  Builder builder(decoded);
  nlohmann::json::sax_parse(decoded.begin(), decoded.end(), &builder,
                            nlohmann::json::input_format_t::json,
                            /*strict=*/true, /*ignore_comments=*/true);
  return std::move(builder.root);
}

void JsonValue::reject(std::string_view expected) const {
  const std::array<std::string, 7> shown{"null",
                                         integer_ != 0 ? "true" : "false",
                                         std::to_string(integer_),
                                         text_.substr(0, 40),
                                         "the text " + excerpt(text_),
                                         fmt::format("a list of {}", children_.size()),
                                         "an object"};
  refuse("{} takes {}, not {}", key_.empty() ? "the JSON" : excerpt(key_), expected,
         shown.at(static_cast<std::size_t>(kind_)));
}

bool JsonValue::boolean() const {
  if (kind_ != Kind::boolean) reject("true or false");
  return integer_ != 0;
}

i64 JsonValue::integer(i64 min, i64 max) const {
  if (kind_ != Kind::integer || integer_ < min || integer_ > max) {
    reject(fmt::format("a whole number from {} to {}", min, max));
  }
  return integer_;
}

const std::string& JsonValue::string() const {
  if (kind_ != Kind::string || text_.find('\0') != std::string::npos) reject("text in quotes");
  return text_;
}

const std::vector<JsonValue>& JsonValue::items() const {
  if (kind_ != Kind::array) reject("a list");
  return children_;
}

const std::vector<JsonValue>& JsonValue::members() const {
  if (kind_ != Kind::object) reject("an object");
  return children_;
}

const JsonValue* JsonValue::find(std::string_view key) const {
  const auto found = std::ranges::find(members(), key, &JsonValue::key_);
  return found == children_.end() ? nullptr : &*found;
}

const JsonValue& JsonValue::at(std::string_view key) const {
  if (const JsonValue* const member = find(key)) return *member;
  refuse("the key '{}' is missing", key);
}

bool is_utf8(std::string_view text) {
  try {
    return !nlohmann::json(text).dump().empty();
  } catch (const nlohmann::json::type_error&) {
    return false;
  }
}

void check_name(std::string_view name) {
  if (!is_utf8(name))
    refuse("the layer's name {} is not UTF-8; rename the layer or its file", excerpt(name));
}

}  // namespace maskforge
