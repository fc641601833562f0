// One target for each parser. It may refuse its input; any other error is a bug.
#pragma once

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <functional>

#include "io/formats/matrix_market.h"
#include "io/formats/npy.h"
#include "io/formats/npz.h"
#include "io/formats/safetensors.h"
#include "io/formats/smtx.h"
#include "io/formats/text_grid.h"
#include "io/manifest/manifest.h"
#include "io/stored_layer.h"
#include "problem/mask/mask_codec.h"
#include "runtime/engine/miss_file.h"

namespace maskforge::fuzz {

// A few bytes may rightly describe a matrix of millions of empty rows, which would only slow the
// search.
inline bool is_small(Shape shape) { return shape.rows <= 4096 && shape.cols <= 4096; }

inline void check(const Matrix& matrix, Content content) {
  if (!is_small(matrix.shape)) return;
  try {
    const Mask elements(matrix.shape, {1, 1}, matrix.row_start, matrix.columns);
    if (reblock(elements, own_block(matrix)).hash() != mask_of(matrix, {}).hash()) {
      fail("the mask does not match the entries");
    }
  } catch (const InputError& error) {
    fail("a reader returned a broken matrix: {}", error.what());
  }
  if (matrix.values.size() != (content == Content::values ? matrix.columns.size() : 0)) {
    fail("the values do not match the entries");
  }
}

inline void check(Entries entries, Content content) {
  if (is_small(entries.shape())) check(std::move(entries).to_matrix(), content);
}

inline void read_npy(ByteView input, Content content) {
  why_no_matrix(input);
  const ArrayView array = parse_npy(input);
  if (array.shape.size() != 2 || content == Content::values) array.values();
  check(array.to_matrix(content), content);
}

constexpr std::string_view kMemberEnd = "\n--\n";
constexpr std::array kMemberNames{"format", "shape", "data", "indices",
                                  "indptr", "row",   "col",  "coords"};

// Checksums would stop most mutations, so an input that is no archive is a list of its members.
inline Bytes archive_of(ByteView input) {
  if (is_zip(input)) return {input.begin(), input.end()};
  std::map<std::string, Bytes> members;
  for (const std::string name : kMemberNames) {
    const ByteView member = input.first(std::min(input.size(), text_of(input).find(kMemberEnd)));
    input = input.subspan(std::min(input.size(), member.size() + kMemberEnd.size()));
    if (!member.empty()) members[name + ".npy"].assign(member.begin(), member.end());
  }
  return members.empty() ? Bytes() : format_zip(members);
}

inline void read_npz(ByteView input, Content content) {
  const Bytes file = archive_of(input);
  const ZipDirectory archive = parse_zip(file);
  why_no_matrix(archive);
  if (is_sparse_npz(archive)) return check(parse_sparse_npz(archive, content), content);
  check(parse_dense_npz(archive, std::nullopt, content), content);
}

inline void read_safetensors(ByteView input, Content content) {
  if (!is_safetensors(input)) {
    parse_shard_index(text_of(input));
    return;
  }
  for (const Tensor& tensor : parse_safetensors(input))
    check(tensor.view(input).to_matrix(content), content);
}

// A checkpoint is read from a file, so the input becomes one in memory.
inline void read_stored_layers(ByteView input, Content content) {
  const Descriptor file(::memfd_create("checkpoint", MFD_CLOEXEC));
  if (::write(file.number(), input.data(), input.size()) != std::ssize(input))
    fail("cannot write the input");
  const Checkpoint checkpoint(fmt::format("/proc/self/fd/{}", file.number()));
  for (const Checkpoint::Entry& entry : checkpoint.entries()) {
    StoredLayer::is_companion(checkpoint, entry);
    const std::optional<StoredLayer> layer = StoredLayer::of(checkpoint, entry);
    if (layer && is_small(layer->mask().shape())) check(layer->to_matrix(content), content);
  }
}

inline std::string miss_line(std::string_view operation, std::string_view parameters,
                             int count = 1) {
  const std::vector masks(count, Mask({32, 40}, {16, 16}, {0, 2, 3}, {0, 2, 1}));
  const std::vector texts(count, fmt::format(R"("{:02x}")", fmt::join(encode_mask(masks[0]), "")));
  return fmt::format(
      R"({{"mask_hash":"{}","name":"a","op":"{}","parameters":{},"batch":16,"arch":"sm_80",)"
      R"("device":"A100","processors":108,"masks":[{}]}})"
      "\n",
      Key::hash_of(masks), operation, parameters, fmt::join(texts, ","));
}

inline std::string npy_of(std::string_view descr, const std::vector<i64>& shape,
                          std::string_view data) {
  return std::string(text_of(format_npy(descr, shape, bytes_of(data))));
}

inline std::string member_list(std::string_view format, const std::vector<i64>& data_shape) {
  using namespace std::string_view_literals;
  const std::string pair = npy_of("|i1", {2}, "\0\1"sv);
  std::string list;
  for (const std::string& member :
       {npy_of("|S3", {}, format), npy_of("|u1", {2}, "\2\2"), npy_of("|i1", data_shape, "\7\3"),
        pair, npy_of("|i1", {3}, "\0\1\2"sv), pair, pair}) {
    list += member + std::string(kMemberEnd);
  }
  return list;
}

inline std::string safetensors_of(std::string_view header, std::string_view data) {
  const std::array<u64, 1> length{header.size()};
  return fmt::format("{}{}{}", text_of(bytes_of(length)), header, data);
}

struct Target {
  std::string name;
  std::function<void(ByteView, Content)> read;
  std::vector<std::string> samples;  // valid inputs

  // Returns whether the input was taken.
  bool run(ByteView input) const {
    try {
      read(input, Content::pattern);
      read(input, Content::values);
      return true;
    } catch (const InputError&) {
      return false;
    }
  }
};

inline std::vector<Target> all_targets() {
  const auto text = [](const Bytes& bytes) { return std::string(text_of(bytes)); };
  const Matrix matrix{{4, 4},
                      {0, 2, 3, 3, 4},
                      {0, 1, 1, 3},
                      {1.5, -2, 3, 4},
                      {.dtype = DType::f32, .block = {{2, 2}}}};
  const std::string market = format_matrix_market(matrix);
  // Enough for a compressed block with codes of its own.
  std::string longer = "%%MatrixMarket matrix array integer general\n9 9\n";
  for (int i = 0; i < 81; ++i) longer += fmt::format("{}\n", i * i % 89);
  return {
      {"npy",
       read_npy,
       {text(format_npy(matrix)), npy_of(">i2", {1, 2}, "abcd"),
        npy_of("<f16", {1, 1}, std::string(16, '\0'))}},
      {"npz",
       read_npz,
       {text(format_npz(matrix)), text(format_zip({{"w.npy", format_npy(matrix)}})),
        member_list("csr", {2}), member_list("csc", {2}), member_list("coo", {2}),
        member_list("bsr", {2, 1, 1})}},
      {"matrix_market",
       [](ByteView input, Content content) {
         check(parse_matrix_market(Lines(input), content), content);
       },
       {market, text(format_gzip(bytes_of(market))), text(format_gzip(bytes_of(longer))),
        "%%MatrixMarket matrix array integer skew-symmetric\r\n% note\r\n3 3\r\n1\r\n0\r\n-2\r\n",
        "%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n3 3\n"}},
      {"smtx",
       [](ByteView input, Content content) { check(parse_smtx(Lines(input), content), content); },
       {"% note\n2, 4, 3\n0 1 3 \n2 0 3 \n"}},
      {"text_grid",
       [](ByteView input, Content content) {
         check(parse_text_grid(Lines(input), content), content);
       },
       {format_text_grid(matrix, '\t'), "0110\n1001 # note\n",
        "Title\n,0,1,2\n0,True,0,1\n1,\"0\",1.0,0,\n", "a;0,5;1\r\nb;0;2e3\r\n", "[[1 0]\n [0 1]]",
        "\"1,0,1\"\n\"\"\"0\"\",1,1\"\n", "# values only\n3\t2\n0\t1\n",
        std::string("\xff\xfe"
                    "1\0 \0"
                    "0\0",
                    8)}},
      {"safetensors",
       read_safetensors,
       {safetensors_of(
            R"({"__metadata__":{"a":"b"},"w":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]},)"
            R"("m":{"dtype":"U8","shape":[1,2],"data_offsets":[8,10]}} )",
            "abcdefghij"),
        R"({"metadata":{"total_size":8},"weight_map":{"w":"a.safetensors"}})"}},
      {"stored_layer",
       read_stored_layers,
       {safetensors_of(R"({"w":{"dtype":"BF16","shape":[2,1,2],"data_offsets":[0,8]},)"
                       R"("w_shape":{"dtype":"U8","shape":[2],"data_offsets":[8,10]},)"
                       R"("w_row_start":{"dtype":"I8","shape":[3],"data_offsets":[10,13]},)"
                       R"("w_columns":{"dtype":"U8","shape":[2],"data_offsets":[13,15]},)"
                       R"("w_gates":{"dtype":"F16","shape":[2],"data_offsets":[15,19]}})",
                       std::string_view("a?b?c?d?\2\3\0\1\2\1\0k<l<", 19))}},
      {"misses",
       [](ByteView input, Content /*content*/) { parse_misses(Lines(input)); },
       {miss_line("linear", R"({"dtype":"f16","bias":true,"activation":"gelu","sm_limit":2})") +
            miss_line("linear_dx", R"({"dtype":"f32","live":true,"threads":2})") +
            miss_line("linear_dw", R"({"dtype":"bf16","live":true,"f32_gradient":true})"),
        miss_line("linear",
                  R"({"dtype":"f16","quantization":"int4","group":8,"zero_points":true})") +
            miss_line("linear", R"({"dtype":"f16","quantization":"fp8","fp8_output":true})") +
            miss_line("linear", R"({"dtype":"f16","gated":true,"experts":2})", 4) +
            miss_line("linear_dx", R"({"dtype":"f16","experts":2})", 2) +
            miss_line("linear_dw", R"({"dtype":"f16","experts":2})", 2),
        miss_line("attention_backward",
                  R"({"heads":4,"key_heads":2,"head_size":64,"causal":true,"align_first":true})",
                  2) +
            miss_line("attention_decode",
                      R"({"window":9,"sinks":1,"source":"live","page_size":16,"queries":2})")}},
      {"manifest",
       [](ByteView input, Content /*content*/) { parse_manifest(text_of(input), "", {}); },
       {R"({"defaults":{"block":[2,4],"batches":[1,9],"dtype":"f16","op":"linear","sm_limit":4,"layouts":2},"layers":[)"
        R"({"file":"a.npy","rows":[0,4],"bias":true,"activation":"gelu","grid":true,"compact":false},)"
        R"({"name":"b","concat":["c:d",{"file":"e","cols":[4,8],"transpose":true}],"concat_axis":"rows",)"
        R"("shards":2,"shard_axis":"cols","residual":true,"live":false,"f32_gradient":false}]})",
        R"({"defaults":{"block":16,"passes":["forward","backward"]},"layers":[)"
        R"({"file":"a","quantization":"int4","group":32,"zero_points":true,"fp8_output":false},)"
        R"({"name":"b","op":"gated","masks":["g",{"file":"u","rows":[0,16]}],"shards":2},)"
        R"({"name":"c","op":"experts","shape":[32,64],"experts":4,"gated":true,"tf32":true},)"
        R"({"file":"d","op":"attention","heads":4,"key_heads":2,"head_size":64,"causal":true,)"
        R"("window":9,"sinks":1,"align_last":true,"device_masks":true,"page_size":16,"queries":2}]})"}},
  };
}

}  // namespace maskforge::fuzz
