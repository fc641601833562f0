#include "io/formats/gzip.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>

namespace maskforge {
namespace {

constexpr int kGzipWindowBits = MAX_WBITS + 16;

// zlib counts in 32 bits, so it is handed this much at a time.
constexpr std::size_t kMaxStep = std::size_t{1} << 30;

std::shared_ptr<z_stream> new_stream(int (*end)(z_stream*)) {
  return {new z_stream{}, [end](z_stream* stream) {
            end(stream);
            delete stream;
          }};
}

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

}  // namespace

bool is_gzip(ByteView file) { return text_of(file).starts_with("\x1f\x8b\x08"); }

GzipReader::GzipReader(ByteView file) : stream_(new_stream(inflateEnd)), input_(file) {
  if (inflateInit2(stream_.get(), kGzipWindowBits) != Z_OK) throw std::bad_alloc();
}

void GzipReader::end_member() {
  ended_ = text_of(input_).find_first_not_of('\0') == std::string_view::npos;
  if (!ended_ && !is_gzip(input_)) {
    refuse("the compressed data is damaged: something that is no gzip member follows its end");
  }
  inflateReset(stream_.get());
}

i64 GzipReader::read(std::span<std::uint8_t> buffer) {
  std::span<std::uint8_t> rest = buffer;
  while (!rest.empty() && !ended_) {
    const int status = step(inflate, *stream_, Z_NO_FLUSH, input_, rest);
    if (status == Z_STREAM_END) {
      end_member();
    } else if (status == Z_BUF_ERROR) {
      refuse("the compressed data is cut short");
    } else if (status != Z_OK) {
      refuse("the compressed data is damaged: {}",
             stream_->msg != nullptr ? stream_->msg : zError(status));
    }
  }
  return std::ssize(buffer) - std::ssize(rest);
}

Bytes format_gzip(ByteView data) {
  constexpr int kLevel = 3;  // higher ones take several times as long on indices, and gain little
  constexpr int kMemoryLevel = 8;
  const auto stream = new_stream(deflateEnd);
  if (deflateInit2(stream.get(), kLevel, Z_DEFLATED, kGzipWindowBits, kMemoryLevel,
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

}  // namespace maskforge
