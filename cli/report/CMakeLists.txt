# Puts the page's files together, and embeds the result.

function(read_files variable)
  set(all "")
  foreach(name IN LISTS ARGN)
    file(READ ${name} text)
    string(APPEND all "${text}")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  set(${variable} "${all}" PARENT_SCOPE)
endfunction()

read_files(style page.css)
read_files(script elements.js figures.js charts.js table.js main.js)
read_files(page page.html)
string(CONFIGURE "${page}" page @ONLY)
file(CONFIGURE OUTPUT page.cpp @ONLY CONTENT [[
#include "cli/report/page.h"
std::string_view maskforge::cli::empty_report_page() { return R"embedded(@page@)embedded"; }
]])

target_sources(maskforge_cli PRIVATE command.cpp ${CMAKE_CURRENT_BINARY_DIR}/page.cpp)
