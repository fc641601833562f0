// Where the default database lies.
#pragma once

#include <filesystem>
#include <vector>

namespace maskforge {

// `given`, else $MASKFORGE_DB, else maskforge/kernels.db in the XDG cache folder. On a network file
// system, whose locks may not reach other machines, that is this machine's own kernels.HOST.db.
std::filesystem::path database_path(const std::filesystem::path& given);

// If `database` is such a machine's own: the other default databases in its folder.
std::vector<std::filesystem::path> peer_databases(const std::filesystem::path& database);

}  // namespace maskforge
