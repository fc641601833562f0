#include "base/spellings.h"

#include "base/fields.h"

namespace maskforge {

std::string usual_spelling(std::string_view typed) {
  constexpr std::pair<std::string_view, std::string_view> kSynonyms[] = {
      {"float16", "f16"},        {"fp16", "f16"},
      {"bfloat16", "bf16"},      {"float32", "f32"},
      {"fp32", "f32"},           {"float64", "f64"},
      {"fp64", "f64"},           {"swish", "silu"},
      {"gelu_new", "gelu_tanh"}, {"gelu_pytorch_tanh", "gelu_tanh"},
      {"columns", "cols"}};
  std::string name = replaced(lower_case(trimmed(typed)), "-", "_");
  constexpr std::string_view kTorch = "torch.";
  if (name.starts_with(kTorch)) name.erase(0, kTorch.size());
  for (const auto& [synonym, ours] : kSynonyms) {
    if (name == synonym) return std::string(ours);
  }
  return name;
}

}  // namespace maskforge
