// A safetensors file. The runtime reads its sparse matrices, and this all other tensors.
#pragma once

#include <maskforge/maskforge.h>

#include <array>
#include <cstdint>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

class Checkpoint {
 public:
  explicit Checkpoint(std::string path) : path_(std::move(path)) {
    std::ifstream file(path_, std::ios::binary);
    if (!file.read(reinterpret_cast<char*>(&header_bytes_), sizeof(header_bytes_)))
      throw maskforge::InputError("cannot read " + path_);
    file >> header_;
  }

  bool has(const std::string& name) const { return header_.contains(name); }

  maskforge::DType dtype(const std::string& name) const {
    const nlohmann::json& type = header_.at(name).at("dtype");
    if (type != "F32" && type != "BF16") throw maskforge::InputError(name + " must be f32 or bf16");
    return type == "F32" ? maskforge::DType::f32 : maskforge::DType::bf16;
  }

  // Those of them that it has, one after the other.
  std::vector<char> read(const std::vector<std::string>& names) const {
    std::vector<char> bytes;
    std::ifstream file(path_, std::ios::binary);
    for (const std::string& name : names) {
      if (!has(name)) continue;
      const auto [begin, end] =
          header_.at(name).at("data_offsets").get<std::array<std::int64_t, 2>>();
      bytes.resize(bytes.size() + (end - begin));
      file.seekg(8 + header_bytes_ + begin)
          .read(bytes.data() + bytes.size() - (end - begin), end - begin);
      if (!file) throw maskforge::InputError(path_ + " is cut short");
    }
    return bytes;
  }

  maskforge::SparseMatrix matrix(const std::string& module) const {
    return maskforge::SparseMatrix::load(path_ + ":" + module + ".weight");
  }

 private:
  std::string path_;
  std::int64_t header_bytes_ = 0;
  nlohmann::json header_;
};
