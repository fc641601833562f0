#include <cstring>

#include "fuzz/targets.h"
#include "io/matrix_file.h"
#include "samples.h"
#include "support/scratch.h"

namespace maskforge::test {
namespace {

using namespace std::string_view_literals;
using fuzz::npy_of;
using fuzz::safetensors_of;
using Members = std::map<std::string, Bytes>;

Matrix read_npy_bytes(std::string_view file, Content content = Content::values) {
  return parse_npy(bytes_of(file)).to_matrix(content);
}

Bytes integers(const std::vector<i64>& values) {
  return format_npy("<i8", {std::ssize(values)}, bytes_of(values));
}

// The archive with a wrong checksum for one member, in the directory.
Bytes with_bad_checksum(Bytes file, const std::string& name) {
  constexpr std::size_t kFromChecksumToName = 30;
  file[text_of(file).rfind(name + ".npy") - kFromChecksumToName] ^= 1;
  return file;
}

Members members_of(std::string_view format, const std::vector<i64>& shape,
                   const std::vector<i64>& data) {
  return {{"format.npy", format_npy("|S3", {}, bytes_of(format))},
          {"shape.npy", integers(shape)},
          {"data.npy", integers(data)}};
}

Matrix read_members(const Members& members) {
  const Bytes file = format_zip(members);
  return parse_sparse_npz(parse_zip(file), Content::values).to_matrix();
}

Members with(Members members, const Members& changes) {
  for (const auto& [name, array] : changes) members[name] = array;
  return members;
}

std::string one_tensor(std::string_view fields, std::string_view data) {
  return safetensors_of(fmt::format(R"({{"w":{{{}}}}})", fields), data);
}

}  // namespace

TEST_CASE(".npy files have any real type, byte order and layout", "[problem]") {
  CHECK(rows_of(read_npy_bytes(npy_of("|b1", {1, 2}, "\0\1"sv))) == Rows{{0, 1}});
  CHECK(rows_of(read_npy_bytes(npy_of("|i1", {1, 2}, "\x80\x7f"))) == Rows{{-128, 127}});
  CHECK(rows_of(read_npy_bytes(npy_of(">i2", {1, 2}, "\xff\xfe\1\0"sv))) == Rows{{-2, 256}});
  CHECK(rows_of(read_npy_bytes(npy_of("<u4", {1, 1}, "\0\0\0\x80"sv))) == Rows{{0x1p31}});
  CHECK(rows_of(read_npy_bytes(npy_of(">f4", {1, 1}, "\x3f\xc0\0\0"sv))) == Rows{{1.5}});
  const std::array<long double, 2> wide{0, -2.5};
  CHECK(rows_of(read_npy_bytes(npy_of("<f16", {1, 2}, text_of(bytes_of(wide))))) ==
        Rows{{0, -2.5}});
  CHECK(read_npy_bytes(npy_of("<f2", {1, 2}, "\0\x80\0\x3c"sv)).columns == std::vector{1});

  std::string fortran = npy_of("|u1", {2, 3}, "\1\2\3\4\5\6");
  fortran.replace(fortran.find("False"), 5, "True ");
  CHECK(rows_of(read_npy_bytes(fortran)) == Rows{{1, 3, 5}, {2, 4, 6}});
  CHECK(parse_npy(bytes_of(fortran)).values() == std::vector<double>{1, 3, 5, 2, 4, 6});
}

TEST_CASE("complex values are a pattern and no weights", "[problem]") {
  const std::string file =
      npy_of("<c8", {1, 3}, text_of(bytes_of(std::array<float, 6>{0, 2, 0, 0, 3, 0})));
  CHECK(read_npy_bytes(file, Content::pattern).columns == std::vector{0, 2});
  CHECK_REFUSED(read_npy_bytes(file), "complex");
}

TEST_CASE("a bad .npy file is refused", "[problem]") {
  CHECK_REFUSED(read_npy_bytes(npy_of("<f4", {1 << 26, 1 << 26}, "abcd")), "cut short");
  CHECK_REFUSED(read_npy_bytes(npy_of("<f4", {i64{1} << 62, 4}, "")), "cut short");
  CHECK_REFUSED(read_npy_bytes(npy_of("|u1", {1, 1}, "ab")), "one array to a file");
  CHECK_REFUSED(read_npy_bytes(npy_of("|u1", {1, 1, 1}, "a")), "2 dimensions");
  CHECK_REFUSED(read_npy_bytes(npy_of("|u1", {0, 1}, "")), "each side");
  CHECK_REFUSED(read_npy_bytes(npy_of("|O", {1, 1}, "")), "never unpickled");
  CHECK_REFUSED(read_npy_bytes(npy_of("<U1", {1, 1}, "abcd")), "'<U1' is not supported");
}

TEST_CASE("SciPy's formats are sorted, and their duplicates summed", "[problem]") {
  const Rows expected{{0, 0, 5}, {7, 0, 0}};
  const Members coo =
      with(members_of("coo", {2, 3}, {7, 2, 3, 0}),
           {{"row.npy", integers({1, 0, 0, 0})}, {"col.npy", integers({0, 2, 2, 1})}});
  CHECK(rows_of(read_members(coo)) == expected);
  CHECK(read_members(coo).columns == std::vector{1, 2, 0});
  const Members csc =
      with(members_of("csc", {2, 3}, {7, 2, 3}),
           {{"indptr.npy", integers({0, 1, 1, 3})}, {"indices.npy", integers({1, 0, 0})}});
  CHECK(rows_of(read_members(csc)) == expected);
  const Bytes old_format = format_npy("<U3", {}, bytes_of("c\0\0\0s\0\0\0c\0\0\0"sv));
  CHECK(rows_of(read_members(with(csc, {{"format.npy", old_format}}))) == expected);
  const Bytes truths = format_npy("|b1", {3}, bytes_of("\1\1\1"sv));
  CHECK(rows_of(read_members(with(csc, {{"data.npy", truths}}))) == Rows{{0, 0, 1}, {1, 0, 0}});

  CHECK_REFUSED(read_members(with(csc, {{"indices.npy", integers({2, 0, 0})}})),
                "outside the shape");
  CHECK_REFUSED(read_members(with(csc, {{"indptr.npy", integers({0, 2, 1, 3})}})), "must rise");
  CHECK_REFUSED(read_members(with(csc, {{"shape.npy", integers({2, 1 << 26})}})),
                "'indptr' has the shape (4)");
  CHECK_REFUSED(read_members(with(coo, {{"shape.npy", integers({2, 1 << 30})}})), "each side");
  CHECK_REFUSED(read_members(members_of("coo", {2, 3}, {})), "no array 'row'");
  CHECK_REFUSED(read_members(members_of("dia", {2, 3}, {})), "tocsr()");
}

TEST_CASE("a damaged archive is refused", "[problem]") {
  const Bytes file = format_zip({{"a", Bytes(1000, 7)}});
  const std::size_t directory = text_of(file).find("PK\1\2");
  const auto read_changed = [&](std::size_t offset) {
    Bytes changed = file;
    changed[directory + offset] ^= 0x10;
    parse_zip(changed).at("a").verify();
  };
  CHECK(parse_zip(file).at("a").read(1000) == Bytes(1000, 7));
  CHECK_REFUSED(read_changed(16), "checksum");
  CHECK_REFUSED(read_changed(24), "holds less than");
  CHECK_REFUSED(read_changed(27), "cannot hold");
  CHECK_REFUSED(parse_zip(ByteView(file).first(directory)), "cut short");
}

TEST_CASE("an archive with too many members is refused by its count alone", "[problem]") {
  std::string file = "PK\3\4PK\6\6" + std::string(72, '\0') + "PK\5\6" + std::string(18, '\0');
  file[4 + 32 + 2] = 5;
  CHECK_REFUSED(parse_zip(bytes_of(file)), "327680 ZIP members are over the limit");
}

TEST_CASE("no array of an archive is read until all are known to be whole", "[problem]") {
  const std::string name = GENERATE("data", "indices");
  const Bytes file =
      format_zip(with(members_of("csr", {2, 3}, {7, 2}),
                      {{"indptr.npy", integers({0, 9, 2})}, {"indices.npy", integers({1, 0})}}));
  const ZipDirectory archive = parse_zip(file);
  CHECK_REFUSED(parse_sparse_npz(archive, Content::values), "must rise");
  CHECK_REFUSED(parse_sparse_npz(parse_zip(with_bad_checksum(file, name)), Content::values),
                name + ": the ZIP member is damaged");
}

TEST_CASE("arrays larger than a buffer are read or refused", "[problem]") {
  const std::vector<i64> zeros(1 << 17);
  const Bytes array = format_npy("<i8", {std::ssize(zeros)}, bytes_of(zeros));
  const Bytes file =
      format_zip(with(members_of("coo", {2, 3}, {}),
                      {{"data.npy", array}, {"row.npy", array}, {"col.npy", array}}));
  const ZipDirectory archive = parse_zip(file);
  CHECK(parse_sparse_npz(archive, Content::values).to_matrix().columns.size() == 1);
  const std::string name = GENERATE("data", "row", "col");
  CHECK_REFUSED(parse_sparse_npz(parse_zip(with_bad_checksum(file, name)), Content::values),
                name + ": the ZIP member is damaged");
}

TEST_CASE("gzip members are inflated in pieces of any size, and never cut or damaged",
          "[problem]") {
  Random random(GENERATE(range(0, 8)));
  std::string text;
  Bytes file;
  std::size_t last_member = 0;
  for (const i64 lines : {random.below(30000), i64{0}, random.below(9), 1 + random.below(30000)}) {
    std::string part;
    for (i64 i = 0; i < lines; ++i) part += fmt::format("{}\n", random.below(1000));
    const Bytes member = format_gzip(bytes_of(part));
    last_member = file.size();
    file.insert(file.end(), member.begin(), member.end());
    text += part;
  }
  const auto inflated = [&](ByteView input) {
    GzipReader reader(input);
    std::string result;
    for (Bytes piece(1); !piece.empty(); result += text_of(piece)) {
      piece.resize(1 + random.below(i64{1} << random.below(18)));
      piece.resize(reader.read(piece));
    }
    return result;
  };
  CHECK((inflated(file) == text));
  for (const i64 missing : {i64{1}, i64{8}, i64{9}, i64(file.size() - last_member - 3)}) {
    CHECK_REFUSED(inflated(ByteView(file).first(file.size() - missing)), "cut short");
  }
  file.resize(file.size() + 100);
  CHECK((inflated(file) == text));
  file.back() = 'x';
  CHECK_REFUSED(inflated(file), "no gzip member");
  file.resize(file.size() - 100);
  file[file.size() - 5] ^= 1;
  CHECK_REFUSED(inflated(file), "damaged: incorrect data check");
}

TEST_CASE("an archive of dense arrays is read by name", "[problem]") {
  const Scratch scratch;
  const Bytes array = format_npy("|u1", {1, 2}, bytes_of("\3\4"sv));
  const std::string one = scratch.write("one.npz", text_of(format_zip({{"arr_0.npy", array}})));
  const std::string two =
      scratch.write("two.npz", text_of(format_zip({{"a.npy", array}, {"b.npy", array}})));
  CHECK(rows_of(read_matrix(one, {}, Content::values)) == Rows{{3, 4}});
  CHECK(rows_of(read_matrix(two + ":b", {.transpose = true}, Content::values)) == Rows{{3}, {4}});
  CHECK_REFUSED(Mask::load(two), "holds 'a', 'b'; name one");
}

TEST_CASE("a tensor comes back from a checkpoint as it was", "[problem]") {
  Random random(GENERATE(range(0, 8)));
  const auto [dtype, type] = GENERATE(std::pair(DType::f16, "F16"), std::pair(DType::bf16, "BF16"),
                                      std::pair(DType::f32, "F32"));
  const Matrix matrix = random_values(random_mask(random), dtype, random);
  const Bytes dense = block_values(matrix, {matrix.shape, matrix.shape, {0, 1}, {0}}, false, dtype);
  const Scratch scratch;
  const std::string file = scratch.write(
      "a:b.safetensors",
      safetensors_of(
          fmt::format(R"({{"x:w":{{"dtype":"{}","shape":[{},{}],"data_offsets":[1,{}]}},)"
                      R"("odd":{{"dtype":"F8_E4M3","shape":[],"data_offsets":[0,1]}}}})",
                      type, matrix.shape.rows, matrix.shape.cols, 1 + dense.size()),
          "?" + std::string(text_of(dense))));
  const Matrix back = read_matrix(file + ":x:w", {}, Content::values);
  CHECK(rows_of(back) == rows_of(matrix));
  CHECK(back.traits.dtype == dtype);
  CHECK(Mask::load(file).hash() == Mask::load(file + ":x:w").hash());
  CHECK_REFUSED(Mask::load(file + ":odd"), "'F8_E4M3' is not supported");
  CHECK_REFUSED(Mask::load(file + ":w"), "no such tensor; the checkpoint has x:w");
}

TEST_CASE("a bad safetensors header is refused", "[problem]") {
  const auto parse = [](const std::string& file) { return parse_safetensors(bytes_of(file)); };
  CHECK_REFUSED(parse(one_tensor(R"("dtype":"U8","shape":[9],"data_offsets":[0,9])", "ab")),
                "cut short");
  CHECK_REFUSED(parse(one_tensor(R"("dtype":"F32","shape":[2],"data_offsets":[0,2])", "ab")),
                "do not match the shape");
  CHECK_REFUSED(parse(one_tensor(R"("dtype":"U8","shape":[1],"data_offsets":[1,2])", "ab")),
                "hole");
  CHECK_REFUSED(parse(one_tensor(R"("dtype":"U8","shape":[-1])", "")),
                "'shape' takes a whole number");
  CHECK_REFUSED(parse(one_tensor(R"("dtype":"U8","dtype":"I8")", "")), "'dtype' appears twice");
  CHECK_REFUSED(parse(one_tensor("\"a\":" + std::string(100000, '['), "")), "nested over 32");
  CHECK_REFUSED(parse(std::string("\0\0\0\0\1\0\0\0{}", 10)), "cannot hold a header");
  CHECK_REFUSED(parse("version https://git-lfs"), "git lfs pull");
  CHECK_REFUSED(parse_shard_index(R"({"weight_map":{"w":"../a"}})"), "in the index's folder");
}

TEST_CASE("a pickle is never read, whatever its name", "[problem]") {
  const Scratch scratch;
  const std::string torch(text_of(format_zip({{"archive/data.pkl", {}}})));
  for (const std::string& file :
       {scratch.write("a.pt", torch), scratch.write("b.BIN", "1 0\n"),
        scratch.write("c.npz", torch), scratch.write("d.safetensors", "\x80\x02}q")}) {
    CHECK_REFUSED(Mask::load(file), "safetensors.torch.save_file");
  }
}

}  // namespace maskforge::test
