// The public C++ API as C functions, so that the benchmarks can reach it from Python.
// Each returns null, or the text of its error.

#include <maskforge/maskforge.h>

namespace {

struct Layer {
  maskforge::LinearLayer layer;
  maskforge::Workspace workspace;
  std::vector<maskforge::Weights> weights;
};

template <class Action>
const char* attempt(Action action) {
  static std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

extern "C" {

// The layer must be in the database. `values` are bf16 BSR values, and are packed `copies` times.
MASKFORGE_API const char* bridge_open(const char* database, const char* grid_file,
                                      std::int64_t block, std::int64_t batch, const void* values,
                                      std::int64_t copies, void** handle, const char** family) {
  return attempt([&] {
    const maskforge::Library library(
        {.database = database, .on_miss = maskforge::MissPolicy::fail});
    const auto mask = maskforge::Mask::load(grid_file, {.block = {block, block}, .grid = true});
    const maskforge::LinearLayer layer = library.linear(mask, {.batches = {batch}});
    auto opened = std::make_unique<Layer>(Layer{layer, layer.make_workspace(), {}});
    for (std::int64_t i = 0; i < copies; ++i) {
      opened->weights.push_back(
          layer.pack({values, maskforge::DType::bf16, {mask.blocks(), block, block}}));
    }
    *family = opened->layer.kernels().front().family.c_str();
    *handle = opened.release();
  });
}

MASKFORGE_API const char* bridge_run(void* handle, std::int64_t copy, const void* x, void* y,
                                     std::int64_t batch, maskforge::Stream stream, bool chained) {
  return attempt([&] {
    const Layer& opened = *static_cast<const Layer*>(handle);
    opened.layer.run(
        {.x = x, .weights = opened.weights.at(copy), .y = y, .batch = batch, .chained = chained},
        opened.workspace, stream);
  });
}

MASKFORGE_API void bridge_close(void* handle) { delete static_cast<Layer*>(handle); }
}
