// Pickles can run code, so they are recognised and never read.
#pragma once

#include <filesystem>

#include "base/basics.h"

namespace maskforge {

constexpr std::string_view kPickleAdvice =
    "PyTorch and pickle files are never unpickled; if you trust this one, convert it in Python "
    "with safetensors.torch.save_file({k: v.contiguous().clone() for k, v in torch.load(FILE, "
    "map_location='cpu', weights_only=True).items()}, 'model.safetensors')";

bool has_pickle_extension(const std::filesystem::path& path);

// Judges by the name and by the first bytes.
void check_not_pickled(ByteView file, const std::filesystem::path& path);

}  // namespace maskforge
