// How the kernels of a convolution are told of its window; see templates/common/window.cuh.
#pragma once

#include "generator/cuda/kernel_builder.h"
#include "problem/ops/convolution.h"
#include "templates/common/config.cuh"

namespace maskforge {

kernels::ConvWindow kernel_window(const std::optional<ConvWindow>& window);

// The fields of the config's member of that name, and the operands' member `images`. Without a
// window they add nothing.
void add_window(KernelBuilder& kernel, std::string_view name, const kernels::ConvWindow& window);
void add_images(KernelBuilder& kernel, const kernels::ConvWindow& window);

// Whether TMA's im2col mode can walk it, in a 16-bit type.
bool suits_im2col(const ConvWindow& window);

// The source of either product, in boxes of so many tokens by channels.
TensorMapArgument im2col_map(KernelBuilder& kernel, const ConvWindow& window, Shape box);

}  // namespace maskforge
