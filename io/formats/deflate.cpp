#include "io/formats/deflate.h"

#define ZLIB_CONST
#include <isa-l/crc.h>
#include <isa-l/igzip_lib.h>
#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <optional>

namespace maskforge {
namespace {

int window_bits(Wrapper wrapper) { return wrapper == Wrapper::gzip ? MAX_WBITS + 16 : -MAX_WBITS; }

std::shared_ptr<z_stream> new_stream(int (*end)(z_stream*)) {
  return {new z_stream{}, [end](z_stream* stream) {
            end(stream);
            delete stream;
          }};
}

// Both libraries count in 32 bits, so they are handed this much at a time.
constexpr std::size_t kMaxStep = std::size_t{1} << 30;

// Calls inflate or deflate once, and moves both spans past what it used.
int step(int (*code)(z_stream*, int), z_stream& stream, int flush, ByteView& input,
         std::span<std::uint8_t>& output) {
  stream.next_in = input.data();
  stream.avail_in = std::min(input.size(), kMaxStep);
  stream.next_out = output.data();
  stream.avail_out = std::min(output.size(), kMaxStep);
  const int status = code(&stream, flush);
  if (status == Z_MEM_ERROR) throw std::bad_alloc();
  input = input.subspan(stream.next_in - input.data());
  output = output.subspan(stream.next_out - output.data());
  return status;
}

[[noreturn]] void refuse_cut() { refuse("the compressed data is cut short"); }

const char* damage_of(int status) {
  switch (status) {
    case ISAL_INCORRECT_CHECKSUM:
      return "its checksum is wrong";
    case ISAL_INVALID_WRAPPER:
    case ISAL_UNSUPPORTED_METHOD:
      return "something that is no gzip member follows its end";
    default:
      return "it has an invalid code";
  }
}

// At least the 57 bits from `bit` on, with zeros past the end.
u64 bits_from(ByteView data, i64 bit) {
  u64 word = 0;
  const i64 byte = bit / 8;
  if (byte + 8 <= std::ssize(data)) {
    std::memcpy(&word, &data[byte], 8);
  } else if (byte < std::ssize(data)) {
    std::memcpy(&word, &data[byte], data.size() - byte);
  }
  return word >> bit % 8;
}

// Whether a block with Huffman codes of its own could start here (RFC 1951, 3.2.7). The lengths of
// its first code must make a complete one, which rules out nearly every other place.
bool may_start_coded_block(ByteView data, i64 bit) {
  const u64 head = bits_from(data, bit);
  if ((head >> 1 & 3) != 2) return false;
  u64 lengths = bits_from(data, bit + 17);
  int code_space = 0;
  for (u64 left = (head >> 13 & 15) + 4; left > 0; --left, lengths >>= 3) {
    code_space += (128 >> (lengths & 7)) & 127;
  }
  return code_space == 128;
}

// What inflating from the middle of a stream came to.
struct Trail {
  int coded_blocks = 0;           // with valid headers
  std::optional<ByteView> after;  // the last block, unless the input ran out before its end
};

// Nothing if the data is not valid from this bit on, or if the steps run out.
std::optional<Trail> follow_blocks(ByteView data, i64 bit, int& steps_left) {
  constexpr int kUnusedBits = 63;
  constexpr int kAfterBlock = 128;
  constexpr int kAfterHeader = 256;
  const auto stream = new_stream(inflateEnd);
  // The output is dropped, so zeros can stand for what came before.
  Bytes scratch(std::size_t{1} << MAX_WBITS);
  if (inflateInit2(stream.get(), window_bits(Wrapper::none)) != Z_OK ||
      inflateSetDictionary(stream.get(), scratch.data(), scratch.size()) != Z_OK) {
    throw std::bad_alloc();
  }
  inflatePrime(stream.get(), static_cast<int>(8 - bit % 8), data[bit / 8] >> bit % 8);
  ByteView input = data.subspan(bit / 8 + 1);
  Trail trail;
  while (steps_left-- > 0) {
    std::span<std::uint8_t> output = scratch;
    const int status = step(inflate, *stream, Z_TREES, input, output);
    const int place = stream->data_type;
    if (status == Z_STREAM_END) return Trail{trail.coded_blocks, input};
    if (status != Z_OK && status != Z_BUF_ERROR) return std::nullopt;
    if ((place & kAfterHeader) != 0) {
      trail.coded_blocks += may_start_coded_block(data, bit) ? 1 : 0;
    } else if ((place & kAfterBlock) != 0) {
      bit = 8 * (std::ssize(data) - std::ssize(input)) - (place & kUnusedBits);
    } else if (status == Z_BUF_ERROR) {
      return trail;
    }
  }
  return std::nullopt;
}

}  // namespace

void check_stream_end(ByteView input, Wrapper wrapper) {
  // A place passes for a header by chance about once in 100,000, so three in a row are real.
  constexpr int kConvincingBlocks = 3;
  constexpr std::size_t kSearchedBytes = std::size_t{1} << 20;
  const std::size_t trailer = wrapper == Wrapper::gzip ? 8 : 0;
  const ByteView tail = input.last(std::min(input.size(), kSearchedBytes));
  // Enough for the false starts in that much real data, and no other data can make it take long.
  int steps_left = 1 << 15;
  for (i64 bit = 8 * std::ssize(tail) - 1; bit >= 0 && steps_left > 0; --bit) {
    if (!may_start_coded_block(tail, bit)) continue;
    const std::optional<Trail> trail = follow_blocks(tail, bit, steps_left);
    if (!trail) continue;
    const bool cut = !trail->after || trail->after->size() < trailer;
    if (trail->coded_blocks >= kConvincingBlocks) {
      if (cut) refuse_cut();
      return;
    }
    if (!cut && (trail->after->size() == trailer || is_gzip(trail->after->subspan(trailer))))
      return;
  }
}

bool is_gzip(ByteView file) { return text_of(file).starts_with("\x1f\x8b\x08"); }

Inflater::Inflater(ByteView input, Wrapper wrapper)
    : state_(std::make_shared<inflate_state>()), input_(input), wrapper_(wrapper) {
  start_member();
}

void Inflater::start_member() {
  isal_inflate_init(state_.get());
  state_->crc_flag = wrapper_ == Wrapper::gzip ? ISAL_GZIP : ISAL_DEFLATE;
}

i64 Inflater::read(std::span<std::uint8_t> buffer) {
  std::span<std::uint8_t> rest = buffer;
  while (!rest.empty() && !ended_) {
    state_->next_in = const_cast<std::uint8_t*>(input_.data());  // which is only read
    state_->avail_in = std::min(input_.size(), kMaxStep);
    state_->next_out = rest.data();
    state_->avail_out = std::min(rest.size(), kMaxStep);
    const int status = isal_inflate(state_.get());
    if (status < 0) refuse("the compressed data is damaged: {}", damage_of(status));
    const bool stuck = state_->next_in == input_.data() && state_->next_out == rest.data();
    input_ = input_.subspan(state_->next_in - input_.data());
    rest = rest.subspan(state_->next_out - rest.data());
    if (state_->block_state == ISAL_BLOCK_FINISH) {
      // A gzip file may have several members, and be padded with zeros.
      ended_ = wrapper_ == Wrapper::none ||
               text_of(input_).find_first_not_of('\0') == std::string_view::npos;
      start_member();
    } else if (stuck) {
      refuse_cut();
    }
  }
  return std::ssize(buffer) - std::ssize(rest);
}

Bytes deflated(ByteView data, Wrapper wrapper) {
  constexpr int kLevel = 3;  // higher ones take several times as long on indices, and gain little
  constexpr int kMemoryLevel = 8;
  const auto stream = new_stream(deflateEnd);
  if (deflateInit2(stream.get(), kLevel, Z_DEFLATED, window_bits(wrapper), kMemoryLevel,
                   Z_DEFAULT_STRATEGY) != Z_OK) {
    throw std::bad_alloc();
  }
  Bytes result;
  Bytes chunk(std::size_t{1} << 16);
  for (int status = Z_OK; status != Z_STREAM_END;) {
    std::span<std::uint8_t> rest = chunk;
    status = step(deflate, *stream, data.size() <= kMaxStep ? Z_FINISH : Z_NO_FLUSH, data, rest);
    if (status < 0) fail("cannot compress: {}", zError(status));
    result.insert(result.end(), chunk.data(), rest.data());
  }
  return result;
}

u32 crc32_of(ByteView data, u32 before) {
  return data.empty() ? before : crc32_gzip_refl(before, data.data(), data.size());
}

}  // namespace maskforge
