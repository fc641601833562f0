// A model's files and databases, and the commands that work on them on simulated GPUs.
#pragma once

#include <bit>
#include <set>

#include "support/catch.h"
#include "support/records.h"
#include "support/scratch.h"

namespace maskforge::test {

using Words = std::vector<std::string>;

inline Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

inline Words simulated(const Words& words) {
  return Words{program_path("maskforge_simulated")} + words;
}

inline std::string output_of(const Words& words) {
  const Outcome outcome = run_simulated(words);
  CAPTURE(words, outcome.err);
  REQUIRE(outcome.status == 0);
  return outcome.out;
}

struct Site {
  Scratch scratch;
  std::string database = scratch / "site.db";

  // A file whose weights of 16x16 have the bits of `number` as their blocks of 4x4.
  std::string layer(int number) const {
    std::vector<float> values(256);
    for (int i = 0; i < 256; ++i)
      values[i] = static_cast<float>(number >> (i / 64 * 4 + i % 16 / 4) & 1);
    return scratch.write_npy(fmt::format("layer{}.npy", number), {16, 16}, values);
  }

  Words db(const Words& words) const { return Words{"db"} + words + Words{"--db", database}; }

  Words tune(const Words& words) const {
    return Words{"tune", "--effort", "quick", "-j", "1", "--db", database} + words;
  }

  Words tune(const std::vector<int>& layers, const std::string& batches) const {
    Words words = tune({"--block", "4", "--batch", batches});
    for (const int number : layers) words.push_back(layer(number));
    return words;
  }

  Words serve() const {
    return {"serve", "--effort", "quick", "-j", "1", "--poll", "0.02", "--db", database};
  }

  // Requests a layer at batch 1, and multiplies by ones. `tag` keeps concurrent runs' files apart.
  Words run(int number, const std::string& tag = "") const {
    const std::string x = scratch.write_npy("x.npy", {16}, std::vector<float>(16, 1));
    return {"run",  layer(number), "--block", "4", "--input", x, "-o", scratch / (tag + "y.npy"),
            "--db", database};
  }

  bool is_right(int number, const std::string& tag = "") const {
    std::vector<double> expected(16);
    for (int i = 0; i < 16; ++i) expected[i] = 4 * std::popcount(number >> i / 4 * 4 & 15U);
    const bool right = read_npy(scratch / (tag + "y.npy")) == expected;
    std::filesystem::remove(scratch / (tag + "y.npy"));
    return right;
  }

  // Of the layers that have winners.
  std::set<std::string> tuned_names() const {
    std::set<std::string> names;
    const auto store = Store::open_to_read(database);
    for (const Entry& entry : store ? store->entries() : std::vector<Entry>()) {
      if (!entry.winners.empty()) names.insert(entry.names.begin(), entry.names.end());
    }
    return names;
  }
};

}  // namespace maskforge::test
