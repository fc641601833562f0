// One tuned f32 product on the CPU through the public C++ API, as C functions for Python.

#include <maskforge/maskforge.h>

#include <cstdio>

namespace {

struct Product {
  maskforge::LinearLayer layer;
  maskforge::Weights weights;
  maskforge::Workspace workspace;
};

}  // namespace

extern "C" {

// `dense` is the whole matrix. Returns null after printing an error.
MASKFORGE_API Product* product_open(const char* database, const char* mask_file, int block,
                                    int batch, int threads, const float* dense) {
  using namespace maskforge;
  try {
    const Library library({.database = database, .device = "cpu", .on_miss = MissPolicy::fail});
    const Mask mask = Mask::load(mask_file, {.block = {{block, block}}});
    const LinearLayer layer =
        library.linear(mask, {.dtype = DType::f32, .batches = {batch}, .threads = threads});
    return new Product{layer,
                       layer.pack({dense, DType::f32, {mask.shape().rows, mask.shape().cols}}),
                       layer.make_workspace()};
  } catch (const Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return nullptr;
  }
}

MASKFORGE_API const char* product_family(const Product* product) {
  return product->layer.kernels().front().family.c_str();
}

MASKFORGE_API void product_run(const Product* product, const float* x, float* y, int batch) {
  product->layer.run({.x = x, .weights = product->weights, .y = y, .batch = batch},
                     product->workspace);
}

// For measuring what a call from Python costs.
MASKFORGE_API void do_nothing() {}
}
