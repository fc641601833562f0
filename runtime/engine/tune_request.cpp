#include "runtime/engine/tune_request.h"

#include <nlohmann/json.hpp>

#include "runtime/cpu/cores.h"
#include "runtime/os/process.h"
#include "runtime/os/shared_library.h"

namespace maskforge {

using nlohmann::json;

// Names and paths go as bytes, since they need not be UTF-8.
Bytes TuneRequest::encode() const {
  const auto raw = [](const std::string& text) { return json::binary({text.begin(), text.end()}); };
  return json::to_cbor({{"operation", json::binary(encode_operation(*operation))},
                        {"batches", batches},
                        {"name", raw(name)},
                        {"device", device},
                        {"database", raw(database.string())}});
}

TuneRequest TuneRequest::decode(ByteView bytes) {
  const json fields = json::from_cbor(bytes.begin(), bytes.end());
  const auto raw = [&](const char* key) {
    return std::string(text_of(fields.at(key).get_binary()));
  };
  return {decode_operation(fields.at("operation").get_binary()), fields.at("batches"), raw("name"),
          fields.at("device"), raw("database")};
}

void tune_in_child(const std::filesystem::path& executable, const TuneRequest& request) {
  const cpu::Unpinned unpinned;  // a CPU's key counts the cores that the child inherits
  ChildProcess child({executable.string(), kTuneRequestCommand});
  child.channel().send(request.encode());
  const std::optional<Bytes> answer = child.channel().receive();
  if (!answer) fail("tuning failed: {} {}", printable(executable.string()), child.stop());
  if (!answer->empty()) fail("tuning failed: {}", text_of(*answer));
}

std::filesystem::path installed_executable() {
  const auto library = file_holding(reinterpret_cast<const void*>(&installed_executable));
  return (library.parent_path() / MASKFORGE_LIBDIR_TO_BINDIR / "maskforge").lexically_normal();
}

}  // namespace maskforge
