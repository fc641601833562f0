// Generates token ids greedily from a block-sparse Llama, Mistral, Qwen2 or Qwen3, in chained
// launches. It never compiles: FOLDER has config.json and model.safetensors, in f32
// or bf16, and the database has the winners. One run with --tune adds any that it lacks.
//
//   generate [--tune] FOLDER DATABASE NEW_TOKENS PROMPT_ID...

#include <maskforge/maskforge.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numbers>
#include <numeric>
#include <set>
#ifdef WITH_CUDA
#include <cuda_runtime.h>
#endif

#include "checkpoint.h"

namespace {

using namespace maskforge;
using Json = nlohmann::json;
using Memory = std::shared_ptr<char>;
using std::int64_t;

constexpr int64_t kPage = 64;

// The memory of the library's device.
struct Device {
  bool is_cpu;

  Memory allocate(int64_t bytes) const {
#ifdef WITH_CUDA
    if (!is_cpu) {
      char* memory = nullptr;
      if (cudaMalloc(&memory, bytes) != cudaSuccess) throw Error("the GPU is out of memory");
      return {memory, cudaFree};
    }
#endif
    return {new char[bytes], std::default_delete<char[]>()};
  }

  // It waits for the kernels before it.
  void copy(void* to, const void* from, int64_t bytes) const {
#ifdef WITH_CUDA
    if (!is_cpu) {
      if (cudaMemcpy(to, from, bytes, cudaMemcpyDefault) != cudaSuccess)
        throw Error("the GPU failed");
      return;
    }
#endif
    std::memcpy(to, from, bytes);
  }

  template <class Value>
  Memory upload(const std::vector<Value>& values) const {
    if (values.empty()) return nullptr;
    Memory memory = allocate(values.size() * sizeof(Value));
    copy(memory.get(), values.data(), values.size() * sizeof(Value));
    return memory;
  }
};

struct Product {
  LinearLayer layer;
  Weights weights;
  Memory bias;
  Memory norm;
  Workspace workspace = layer.make_workspace();
};

struct Block {
  Product qkv, out, up, down;
  Memory q_norm, k_norm, keys, values;
};

class Model {
 public:
  Model(const Library& library, const std::string& folder, int64_t tokens)
      : library_(library),
        config_(Json::parse(std::ifstream(folder + "/config.json"))),
        file_(folder + "/model.safetensors"),
        capacity_(capacity_for(tokens)) {
    const std::set<std::string> known{"llama", "mistral", "qwen2", "qwen3"};
    if (!known.contains(config_.value("model_type", "")))
      throw InputError("the model must be a Llama, Mistral, Qwen2 or Qwen3");
    const Json window = config_.value("sliding_window", Json());
    if (config_.at("hidden_act") != "silu" || (!window.is_null() && window < tokens))
      throw InputError("this example has only SiLU, and no sliding window");
    for (int i = 0; i < config_.at("num_hidden_layers"); ++i)
      blocks_.push_back(block("model.layers." + std::to_string(i) + "."));
  }

  // The likeliest token after this one, which stands at `position`.
  int64_t next(int64_t token, int position) const {
    if (token < 0 || token >= vocabulary_)
      throw InputError("no token has the id " + std::to_string(token));
    device_.copy(x_.get(), &embedding_[token * width_ * bytes_], width_ * bytes_);
    const std::array counters{position, position + 1};  // the slot, and the length
    device_.copy(counters_.get(), counters.data(), sizeof(counters));
    for (const Block& each : blocks_) run(each, position, &each != &blocks_.front());
    run(head_, x_, logits_, {.normed = normed_.get()});
    std::vector<char> logits(vocabulary_ * bytes_);
    device_.copy(logits.data(), logits_.get(), std::ssize(logits));
    const auto logit = [&](int64_t id) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, &logits[id * bytes_], bytes_);
      return std::bit_cast<float>(bits << (32 - 8 * bytes_));
    };
    int64_t best = 0;
    for (int64_t id = 1; id < vocabulary_; ++id) best = logit(id) > logit(best) ? id : best;
    return best;
  }

 private:
  // As in PyTorch, whose winners then serve.
  static int64_t capacity_for(int64_t tokens) {
    int64_t capacity = 512;
    while (capacity < tokens) capacity *= 4;
    return capacity;
  }

  Product product(const std::vector<std::string>& modules, const std::string& norm,
                  LinearOptions options) const {
    std::vector<SparseMatrix> parts;
    std::vector<std::string> biases;
    for (const std::string& module : modules) {
      parts.push_back(file_.matrix(module));
      biases.push_back(module + ".bias");
    }
    options.dtype = dtype_;
    options.batches = {1};
    options.bias = file_.has(biases.front());
    options.norm = norm.empty() ? Norm::none : Norm::rms;
    options.keep_layout = options.chained = true;
    const Memory bias = device_.upload(file_.read(biases));
    const Memory weight = device_.upload(file_.read({norm + ".weight"}));
    if (parts.size() == 2) {
      const LinearLayer layer = library_.gated_linear(parts[0].mask(), parts[1].mask(), options);
      return {layer, layer.pack(parts[0].values(), parts[1].values()), bias, weight};
    }
    const SparseMatrix whole = SparseMatrix::concat(parts, Axis::rows);
    const LinearLayer layer = library_.linear(whole.mask(), options);
    return {layer, layer.pack(whole.values()), bias, weight};
  }

  Block block(const std::string& name) const {
    const std::string attention = name + "self_attn.";
    const int64_t cache_bytes = capacity_ * key_heads_ * head_size_ * bytes_;
    return {product({attention + "q_proj", attention + "k_proj", attention + "v_proj"},
                    name + "input_layernorm",
                    {.rope_heads = heads_,
                     .rope_key_heads = key_heads_,
                     .qk_norm = file_.has(attention + "q_norm.weight")}),
            product({attention + "o_proj"}, "", {.residual = true}),
            product({name + "mlp.gate_proj", name + "mlp.up_proj"},
                    name + "post_attention_layernorm", {.activation = Activation::silu}),
            product({name + "mlp.down_proj"}, "", {.residual = true}),
            device_.upload(file_.read({attention + "q_norm.weight"})),
            device_.upload(file_.read({attention + "k_norm.weight"})),
            device_.allocate(cache_bytes),
            device_.allocate(cache_bytes)};
  }

  Product dense_head() const {
    const LinearLayer layer = library_.linear(
        patterns::uniform({vocabulary_, width_}, {64, 64}, 1),
        {.dtype = dtype_, .batches = {1}, .norm = Norm::rms, .keep_layout = true, .chained = true});
    const std::vector<char> own = file_.read({"lm_head.weight"});
    const std::vector<char>& matrix = own.empty() ? embedding_ : own;
    if (std::ssize(matrix) != vocabulary_ * width_ * bytes_ || file_.has("lm_head.weight_columns"))
      throw InputError("the head must be dense");
    return {layer, layer.pack({matrix.data(), dtype_, {vocabulary_, width_}}), nullptr,
            device_.upload(file_.read({"model.norm.weight"}))};
  }

  double frequency(int pair) const {
    const Json& rope = config_.at("rope_parameters");
    const double plain = std::pow(rope.at("rope_theta").get<double>(), -2.0 * pair / head_size_);
    if (rope.at("rope_type") == "default") return plain;
    if (rope.at("rope_type") != "llama3") throw InputError("this example lacks that kind of RoPE");
    const double turns =
        rope.at("original_max_position_embeddings").get<double>() * plain / (2 * std::numbers::pi);
    const double low = rope.at("low_freq_factor");
    const double kept = (turns - low) / (rope.at("high_freq_factor").get<double>() - low);
    return std::lerp(plain / rope.at("factor").get<double>(), plain, std::clamp(kept, 0.0, 1.0));
  }

  // The cosine of each position's angles, less a phase.
  Memory angles(double phase) const {
    std::vector<float> values(capacity_ * head_size_);
    for (int i = 0; i < head_size_; ++i) {
      const double step = frequency(i % (head_size_ / 2));
      for (int64_t position = 0; position < capacity_; ++position)
        values[position * head_size_ + i] =
            static_cast<float>(std::cos(step * static_cast<double>(position) - phase));
    }
    if (dtype_ == DType::f32) return device_.upload(values);
    std::vector<std::uint16_t> halves(values.size());
    std::ranges::transform(values, halves.begin(), [](float value) {
      return (std::bit_cast<std::uint32_t>(value) + 0x8000) >> 16;
    });
    return device_.upload(halves);
  }

  Memory page_table() const {
    std::vector<std::int32_t> pages(capacity_ / kPage);
    std::iota(pages.begin(), pages.end(), 0);
    return device_.upload(pages);
  }

  // Without a norm, it adds to Y.
  void run(const Product& product, const Memory& x, const Memory& y, NormOperands norm = {},
           const RopeOperands& rope = {}, bool chained = true) const {
    norm.weight = product.norm.get();
    norm.epsilon = config_.at("rms_norm_eps").get<double>();
    product.layer.run({.x = x.get(),
                       .weights = product.weights,
                       .bias = product.bias.get(),
                       .residual = product.norm ? nullptr : y.get(),
                       .y = y.get(),
                       .batch = 1,
                       .chained = chained,
                       .norm = norm,
                       .rope = rope},
                      product.workspace);
  }

  void run(const Block& own, int64_t position, bool chained) const {
    const auto* const counters = reinterpret_cast<const std::int32_t*>(counters_.get());
    const int64_t row = position * head_size_ * bytes_;
    run(own.qkv, x_, qkv_, {.normed = normed_.get()},
        {.cos = cos_.get() + row,
         .sin = sin_.get() + row,
         .q_weight = own.q_norm.get(),
         .k_weight = own.k_norm.get(),
         .slots = counters,
         .key_cache = own.keys.get(),
         .value_cache = own.values.get(),
         .cache_slots = capacity_},
        chained);
    attention_.decode(
        {.q = {qkv_.get()},
         .k = {own.keys.get()},
         .v = {own.values.get()},
         .o = {attended_.get()},
         .batch = {.sequences = 1, .queries = 1, .keys = capacity_, .key_lengths = counters + 1},
         .chained = true},
        {reinterpret_cast<const std::int32_t*>(pages_.get()), capacity_ / kPage, capacity_ / kPage},
        attention_workspace_);
    run(own.out, attended_, x_);
    run(own.up, x_, inner_, {.normed = normed_.get()});
    run(own.down, inner_, x_);
  }

  const Library& library_;
  const Json config_;
  const Checkpoint file_;
  const int64_t capacity_;
  const Device device_{library_.device() == "cpu"};
  const DType dtype_ = file_.dtype("model.norm.weight");
  const int64_t bytes_ = dtype_ == DType::f32 ? 4 : 2;
  const int64_t width_ = config_.at("hidden_size");
  const int64_t vocabulary_ = config_.at("vocab_size");
  const int heads_ = config_.at("num_attention_heads");
  const int key_heads_ = config_.at("num_key_value_heads");
  const int head_size_ = config_.value("head_dim", static_cast<int>(width_ / heads_));
  const std::vector<char> embedding_ = file_.read({"model.embed_tokens.weight"});
  const Product head_ = dense_head();
  const AttentionLayer attention_ =
      library_.attention({patterns::uniform({kPage, capacity_}, {kPage, kPage}, 1)},
                         {.dtype = dtype_,
                          .heads = heads_,
                          .key_heads = key_heads_,
                          .head_size = head_size_,
                          .passes = {AttentionPass::decode},
                          .page_size = kPage,
                          .batches = {1},
                          .chained = true});
  const Workspace attention_workspace_ = attention_.make_workspace({1, 1, capacity_});
  const Memory cos_ = angles(0);
  const Memory sin_ = angles(std::numbers::pi / 2);
  const Memory pages_ = page_table();
  const Memory counters_ = device_.allocate(8);
  const Memory x_ = device_.allocate(width_ * bytes_);
  const Memory normed_ = device_.allocate(width_ * bytes_);
  const Memory qkv_ = device_.allocate(bytes_ * (heads_ + 2 * key_heads_) * head_size_);
  const Memory attended_ = device_.allocate(bytes_ * heads_ * head_size_);
  const Memory inner_ = device_.allocate(bytes_ * config_.at("intermediate_size").get<int64_t>());
  const Memory logits_ = device_.allocate(vocabulary_ * bytes_);
  std::vector<Block> blocks_;
};

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> words(argv + 1, argv + argc);
  const bool tunes = std::erase(words, "--tune") > 0;
  if (words.size() < 4)
    throw InputError("usage: generate [--tune] FOLDER DATABASE NEW_TOKENS PROMPT_ID...");
  LibraryOptions options{.database = words[1],
                         .on_miss = tunes ? MissPolicy::tune : MissPolicy::fail};
#ifndef WITH_CUDA
  options.device = "cpu";
#endif
  const Library library(options);
  std::vector<int64_t> tokens;
  for (std::size_t i = 3; i < words.size(); ++i) tokens.push_back(std::stoll(words[i]));
  const int64_t total = std::ssize(tokens) + std::stoi(words[2]);
  const Model model(library, words[0], total);
  for (int position = 0; position + 1 < total; ++position) {
    const int64_t next = model.next(tokens[position], position);
    if (position + 1 < std::ssize(tokens)) continue;
    tokens.push_back(next);
    std::cout << next << '\n' << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
