#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "cache/records.h"

namespace maskforge::cli {

using Json = nlohmann::ordered_json;
using Table = std::vector<std::vector<std::string>>;

// Indented and with a last line end, or on one line and without. JSON cannot hold a string that is
// not UTF-8, as a path may be, so such a string has \xNN for each byte outside ASCII.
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
void print_table(const Table& rows);

inline Json to_json(Shape shape) { return {shape.rows, shape.cols}; }
inline Json to_json(std::optional<double> value) { return value ? Json(*value) : Json(); }
inline Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

// Adds `joules`, `watts`, `dense_joules` and `dense_watts`, if there is an `own` energy.
void add_energy(Json& object, std::optional<Energy> own, std::optional<Energy> dense);
// For a table: the same four, with joules in mJ.
void add_energy_titles(std::vector<std::string>& row);
void add_energy_cells(std::vector<std::string>& row, std::optional<Energy> own,
                      std::optional<Energy> dense);

// JSON text from the database, which may be damaged, as a value.
Json parse_or_text(const std::string& text);

// For a table: a share, a ratio, a time, and how many times as fast as `baseline_us` it is.
inline std::string format_share(double share) { return fmt::format("{:.1f}%", 100 * share); }
inline std::string format_ratio(double ratio) { return fmt::format("{:.2f}x", ratio); }
std::string format_time(std::optional<double> us);
std::string format_speedup(std::optional<double> us, std::optional<double> baseline_us);

}  // namespace maskforge::cli
