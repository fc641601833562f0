#include "problem/mask/mask_codec.h"

#include "base/limits.h"

namespace maskforge {
namespace {

void put_number(Bytes& bytes, u64 number) {
  for (; number >= 0x80; number >>= 7) bytes.push_back(number | 0x80);
  bytes.push_back(number);
}

i64 take_number(ByteView& bytes) {
  i64 number = 0;
  for (int shift = 0; shift < 28 && !bytes.empty(); shift += 7) {
    const i64 byte = bytes.front();
    bytes = bytes.subspan(1);
    number |= (byte & 0x7f) << shift;
    if (byte < 0x80) return number;
  }
  refuse("a stored mask is damaged");
}

}  // namespace

Bytes encode_mask(const Mask& mask) {
  Bytes bytes;
  for (const Shape extent : {mask.shape(), mask.block()}) {
    put_number(bytes, extent.rows);
    put_number(bytes, extent.cols);
  }
  const i64 rows = mask.grid().rows;
  for (i64 row = 0; row < rows; ++row) {
    const auto columns = mask.columns(row);
    put_number(bytes, columns.size());
    i32 next = 0;
    for (const i32 col : columns) {
      put_number(bytes, col - next);
      next = col + 1;
    }
  }
  return bytes;
}

Mask decode_mask(ByteView bytes) {
  const Shape shape{take_number(bytes), take_number(bytes)};
  const Shape block{take_number(bytes), take_number(bytes)};
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  while (!bytes.empty()) {
    i64 col = -1;
    for (i64 left = take_number(bytes); left > 0; --left) {
      col += take_number(bytes) + 1;
      if (col >= kMaxDimension) refuse("a stored mask is damaged");
      columns.push_back(static_cast<i32>(col));
    }
    row_start.push_back(std::ssize(columns));
  }
  return {shape, block, std::move(row_start), std::move(columns)};
}

}  // namespace maskforge
