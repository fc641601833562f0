#include "cache/schema.h"

#include "base/files.h"

namespace maskforge {
namespace {

constexpr int kApplicationId = 0x4d534b46;  // "MSKF"

// docs/database.md describes these tables.
constexpr const char* kTables = R"sql(
CREATE TABLE masks (
  hash TEXT PRIMARY KEY,
  rows INTEGER NOT NULL,
  cols INTEGER NOT NULL,
  block_rows INTEGER NOT NULL,
  block_cols INTEGER NOT NULL,
  blocks INTEGER NOT NULL,
  pattern BLOB NOT NULL
);
CREATE TABLE problems (
  id INTEGER PRIMARY KEY,
  mask_hash TEXT NOT NULL,
  operation TEXT NOT NULL,
  parameters TEXT NOT NULL,
  arch TEXT NOT NULL,
  device TEXT NOT NULL,
  processors INTEGER NOT NULL,
  batch INTEGER NOT NULL,
  UNIQUE (mask_hash, operation, parameters, arch, device, processors, batch)
);
CREATE TABLE problem_masks (
  problem INTEGER NOT NULL REFERENCES problems,
  position INTEGER NOT NULL,
  mask TEXT NOT NULL REFERENCES masks,
  PRIMARY KEY (problem, position)
) WITHOUT ROWID;
CREATE INDEX problems_by_mask ON problem_masks (mask);
CREATE TABLE names (
  problem INTEGER NOT NULL REFERENCES problems,
  name TEXT NOT NULL,
  PRIMARY KEY (problem, name)
) WITHOUT ROWID;
CREATE TABLE winners (
  problem INTEGER NOT NULL REFERENCES problems,
  layout TEXT NOT NULL,
  family TEXT NOT NULL,
  config TEXT NOT NULL,
  time_us REAL,
  estimate_us REAL NOT NULL,
  shared_bytes INTEGER NOT NULL,
  generator TEXT NOT NULL,
  compiler TEXT NOT NULL,
  effort TEXT NOT NULL,
  budget_s REAL,
  tuned_at TEXT NOT NULL,
  binaries TEXT NOT NULL,
  checksum TEXT NOT NULL,
  plan BLOB NOT NULL,
  fallback_plan BLOB NOT NULL,
  PRIMARY KEY (problem, layout)
);
CREATE TABLE trials (
  problem INTEGER NOT NULL REFERENCES problems,
  generator TEXT NOT NULL,
  config TEXT NOT NULL,
  status TEXT NOT NULL,
  time_us REAL,
  message TEXT NOT NULL,
  PRIMARY KEY (problem, generator, config)
) WITHOUT ROWID;
CREATE TABLE binaries (
  key TEXT PRIMARY KEY,
  checksum TEXT NOT NULL,
  code BLOB NOT NULL
);
CREATE TABLE misses (
  problem INTEGER PRIMARY KEY REFERENCES problems,
  requests INTEGER NOT NULL,
  first_at TEXT NOT NULL,
  last_at TEXT NOT NULL
);
)sql";

// It has no foreign key, since a version that does not know it leaves its rows behind.
constexpr const char* kEnergyTable = R"sql(
CREATE TABLE energy (
  problem INTEGER NOT NULL,
  layout TEXT NOT NULL,
  joules REAL NOT NULL,
  watts REAL NOT NULL,
  PRIMARY KEY (problem, layout)
) WITHOUT ROWID;
)sql";

}  // namespace

bool has_schema(sql::Connection& connection, const std::filesystem::path& path) {
  // One statement, so that all three are read from one state of the file.
  sql::Rows row = connection.query(
      "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
      "FROM pragma_application_id, pragma_user_version");
  row.next();
  const i64 application = row.integer(0);
  const i64 version = row.integer(1);
  if (application == 0 && version == 0 && row.integer(2) == 0) return false;
  if (application != kApplicationId) {
    refuse("database {}: it belongs to another program", shown(path));
  }
  if (version != kSchemaVersion) {
    refuse("database {}: its format is version {}, and this maskforge reads version {}; upgrade",
           shown(path), version, kSchemaVersion);
  }
  return true;
}

void ensure_schema(sql::Connection& connection, const std::filesystem::path& path) {
  if (has_schema(connection, path)) return;
  sql::Transaction transaction(connection, sql::Transaction::Kind::write);
  if (has_schema(connection, path)) return;
  connection.run_script(kTables);
  connection.run(fmt::format("PRAGMA application_id = {}", kApplicationId));
  connection.run(fmt::format("PRAGMA user_version = {}", kSchemaVersion));
  transaction.commit();
}

bool has_energy_table(sql::Connection& connection) {
  return connection.integer("SELECT count(*) FROM sqlite_master WHERE name = 'energy'") > 0;
}

void ensure_energy_table(sql::Connection& connection) {
  if (!has_energy_table(connection)) connection.run_script(kEnergyTable);
}

}  // namespace maskforge
