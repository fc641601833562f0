#pragma once

#include <string_view>

namespace maskforge::cli {

// page.html with its style and scripts. The data takes the place of kReportDataMark.
std::string_view empty_report_page();

constexpr std::string_view kReportDataMark = "<!--data-->";

}  // namespace maskforge::cli
