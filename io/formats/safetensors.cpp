#include "io/formats/safetensors.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "base/files.h"
#include "base/json.h"
#include "base/limits.h"

namespace maskforge {
namespace {

constexpr i64 kPrefixBytes = 8;
constexpr i64 kLargest = std::numeric_limits<i64>::max();

std::optional<Scalar> scalar_named(std::string_view type) {
  using enum Scalar::Kind;
  constexpr std::pair<std::string_view, Scalar> kTypes[] = {{"BOOL", {boolean, 1}},
                                                            {"F16", {real, 2}},
                                                            {"F32", {real, 4}},
                                                            {"F64", {real, 8}},
                                                            {"BF16", {bfloat, 2}},
                                                            {"C64", {complex, 8}},
                                                            {"I8", {signed_integer, 1}},
                                                            {"I16", {signed_integer, 2}},
                                                            {"I32", {signed_integer, 4}},
                                                            {"I64", {signed_integer, 8}},
                                                            {"U8", {unsigned_integer, 1}},
                                                            {"U16", {unsigned_integer, 2}},
                                                            {"U32", {unsigned_integer, 4}},
                                                            {"U64", {unsigned_integer, 8}}};
  for (const auto& [name, scalar] : kTypes) {
    if (name == type) return scalar;
  }
  return std::nullopt;
}

Tensor parse_tensor(const JsonValue& entry, Range data) {
  Tensor tensor{.name = entry.key(), .type = entry.at("dtype").string()};
  tensor.scalar = scalar_named(tensor.type);
  for (const JsonValue& side : entry.at("shape").items()) {
    tensor.shape.push_back(side.integer(0, kLargest));
  }
  const JsonValue& offsets = entry.at("data_offsets");
  if (offsets.items().size() != 2) offsets.reject("a begin and an end");
  const i64 begin = offsets.items()[0].integer(0, kLargest);
  const i64 end = offsets.items()[1].integer(begin, kLargest);
  if (end > data.end - data.begin) {
    refuse("the file is cut short: it has {} bytes of data, but this ends at {}",
           data.end - data.begin, end);
  }
  if (tensor.scalar && array_bytes(*tensor.scalar, tensor.shape) != end - begin) {
    refuse("its {} bytes do not match the shape {} of {}", end - begin, shape_text(tensor.shape),
           tensor.type);
  }
  tensor.bytes = {data.begin + begin, data.begin + end};
  return tensor;
}

void check_tiling(std::vector<Tensor>& tensors, Range data) {
  std::ranges::sort(tensors, {},
                    [](const Tensor& t) { return std::pair(t.bytes.begin, t.bytes.end); });
  for (const Tensor& tensor : tensors) {
    if (tensor.bytes.begin != data.begin) {
      refuse("the tensor {} overlaps another, or leaves a hole", excerpt(tensor.name));
    }
    data.begin = tensor.bytes.end;
  }
  if (data.begin != data.end) refuse("{} bytes follow the last tensor", data.end - data.begin);
}

}  // namespace

bool is_safetensors(ByteView file) {
  const std::size_t start = text_of(file).find_first_not_of(" \t\r\n", kPrefixBytes);
  return start != std::string_view::npos && file[start] == '{' && file[kPrefixBytes - 1] == 0 &&
         file[kPrefixBytes - 2] == 0;
}

ArrayView Tensor::view(ByteView file) const {
  if (!scalar) refuse("the type {} is not supported; save it as BF16, F16 or F32", excerpt(type));
  if (bytes.end > std::ssize(file)) refuse("the file has changed while it was being read");
  return {*scalar, shape, false, file.subspan(bytes.begin, bytes.end - bytes.begin)};
}

std::vector<Tensor> parse_safetensors(ByteView file) {
  if (text_of(file).starts_with("version https://git-lfs")) {
    refuse("this is a Git LFS pointer, and not the tensors; run 'git lfs pull'");
  }
  if (!is_safetensors(file)) {
    refuse("this is not a safetensors file: it starts with {}", excerpt(text_of(file)));
  }
  i64 length = 0;
  std::memcpy(&length, file.data(), kPrefixBytes);
  if (length > std::ssize(file) - kPrefixBytes) {
    refuse("the file is cut short: its {} bytes cannot hold a header of {}", file.size(), length);
  }
  const JsonValue header = JsonValue::parse(text_of(file.subspan(kPrefixBytes, length)));
  const Range data{kPrefixBytes + length, std::ssize(file)};
  std::vector<Tensor> tensors;
  for (const JsonValue& entry : header.members()) {
    if (entry.key() == "__metadata__") continue;
    tensors.push_back(naming("tensor " + entry.key(), [&] { return parse_tensor(entry, data); }));
  }
  check_tiling(tensors, data);
  return tensors;
}

std::map<std::string, std::vector<std::string>> parse_shard_index(std::string_view json) {
  const JsonValue index = JsonValue::parse(json);
  std::map<std::string, std::vector<std::string>> shards;
  for (const JsonValue& entry : index.at("weight_map").members()) {
    if (entry.string().find('/') != std::string::npos) entry.reject("a file in the index's folder");
    shards[entry.string()].push_back(entry.key());
  }
  return shards;
}

}  // namespace maskforge
