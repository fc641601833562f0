#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "base/basics.h"

namespace maskforge::cli {

using Json = nlohmann::ordered_json;

// Indented and with a last line end, or on one line and without.
std::string json_text(const Json& value);
std::string one_line(const Json& value);

void print_json(const Json& value);

// One "key: value" line for each member of an object.
void print_fields(const Json& object);

// Prints either way.
inline void print_result(const Json& object, bool json) {
  (json ? print_json : print_fields)(object);
}

// The first row is the header. Columns of numbers are aligned to the right.
void print_table(const std::vector<std::vector<std::string>>& rows);

inline Json to_json(Shape shape) { return {shape.rows, shape.cols}; }
inline Json to_json(std::optional<double> value) { return value ? Json(*value) : Json(); }

// JSON text from the database, which may be damaged, as a value.
Json parse_or_text(const std::string& text);

// For a table: a time, and how many times as fast as `baseline_us` it is.
std::string format_time(std::optional<double> us);
std::string format_speedup(std::optional<double> us, std::optional<double> baseline_us);

}  // namespace maskforge::cli
