#include "cli/output.h"

#include <algorithm>
#include <cstdlib>

#include "base/json.h"

namespace maskforge::cli {
namespace {

void escape_foreign_bytes(Json& value) {
  if (value.is_structured()) {
    for (Json& member : value) escape_foreign_bytes(member);
  } else if (value.is_string() && !is_utf8(value.get_ref<std::string&>())) {
    std::string escaped;
    for (const std::uint8_t byte : value.get_ref<std::string&>())
      escaped += byte < 0x80 ? fmt::format("{:c}", byte) : fmt::format("\\x{:02x}", byte);
    value = escaped;
  }
}

std::string dump(Json value, int indent) {
  escape_foreign_bytes(value);
  return value.dump(indent);
}

bool looks_numeric(const std::string& cell) {
  return cell.find_first_not_of("0123456789.-%x") == std::string::npos;
}

}  // namespace

std::string json_text(const Json& value) { return dump(value, 2) + "\n"; }

std::string one_line(const Json& value) { return dump(value, -1); }

void print_json(const Json& value) { fmt::print("{}", json_text(value)); }

void print_fields(const Json& object) {
  std::size_t width = 0;
  for (const auto& field : object.items()) width = std::max(width, field.key().size());
  for (const auto& field : object.items()) {
    const Json& value = field.value();
    fmt::print("{:{}} {}\n", field.key() + ":", width + 1,
               value.is_string() ? printable(value.get<std::string>()) : dump(value, -1));
  }
}

void print_table(const Table& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  std::vector<bool> numeric(widths.size(), true);
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], printable(row[i]).size());
      if (numeric[i] && &row != &rows.front()) numeric[i] = looks_numeric(row[i]);
    }
  }
  std::string line;
  for (const auto& row : rows) {
    line.clear();
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string cell = printable(row[i]);
      const std::size_t padding = widths[i] - cell.size();
      line.append(numeric[i] ? padding : 0, ' ').append(cell);
      line.append(numeric[i] ? 2 : padding + 2, ' ');
    }
    fmt::print("{}\n", std::string_view(line).substr(0, line.find_last_not_of(' ') + 1));
  }
}

void add_energy(Json& object, std::optional<Energy> own, std::optional<Energy> dense) {
  if (!own) return;
  const auto rounded = [](double value) {
    return Json(std::strtod(fmt::format("{:.4g}", value).c_str(), nullptr));
  };
  object.update({{"joules", rounded(own->joules)},
                 {"watts", rounded(own->watts)},
                 {"dense_joules", dense ? rounded(dense->joules) : Json()},
                 {"dense_watts", dense ? rounded(dense->watts) : Json()}});
}

void add_energy_titles(std::vector<std::string>& row) {
  row.insert(row.end(), {"mJ", "W", "dense mJ", "dense W"});
}

void add_energy_cells(std::vector<std::string>& row, std::optional<Energy> own,
                      std::optional<Energy> dense) {
  for (const std::optional<Energy>& each : {own, dense}) {
    row.push_back(each ? fmt::format("{:.2f}", 1e3 * each->joules) : "-");
    row.push_back(each ? fmt::format("{:.0f}", each->watts) : "-");
  }
}

Json parse_or_text(const std::string& text) {
  Json value = Json::parse(text, nullptr, false);
  return value.is_discarded() ? Json(text) : value;
}

std::string format_time(std::optional<double> us) { return us ? fmt::format("{:.1f}", *us) : "-"; }

std::string format_speedup(std::optional<double> us, std::optional<double> baseline_us) {
  return us && baseline_us ? format_ratio(*baseline_us / *us) : "-";
}

}  // namespace maskforge::cli
