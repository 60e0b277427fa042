// Greedy decoding of a Llama model from a Hugging Face folder, plain or quantized.
//
//   decode FOLDER cpu|cuda COUNT TOKEN...
//
// It reads the prompt's tokens one at a time, and then prints COUNT more, each with its log-probability.
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <fusemm/fusemm.hpp>
#include <map>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "llama_config.hpp"
#include "llama_functions.hpp"

namespace {

using fusemm::Argument;
using fusemm::DType;
using fusemm::Launch;
using fusemm::TensorView;

/// A function that every layer runs. It is prepared once, and each later layer gets a copy of that launch
/// with its own addresses. The copies share one workspace.
class LayerFunction {
 public:
  explicit LayerFunction(const fusemm::Function& function) : function_(function) {}

  Launch bind(fusemm::List<Argument> arguments, fusemm::List<TensorView> results) {
    for (Launch launch : prepared_) {
      try {
        launch.rebind(arguments, results);
        return launch;
      } catch (const fusemm::InvalidArgument&) {
        // A checkpoint may quantize its layers in different ways, and each way needs its own plan.
      }
    }
    return prepared_.emplace_back(function_.prepare(arguments, results));
  }

 private:
  fusemm::Function function_;
  std::vector<Launch> prepared_;
};

struct Prediction {
  std::int64_t token = 0;
  float log_probability = 0;
};

class Decoder {
 public:
  Decoder(const fusemm::Checkpoint& checkpoint, fusemm::Device device, std::int64_t positions)
      : checkpoint_(checkpoint), device_(device) {
    const LlamaConfig config(checkpoint);
    const std::string table = "model.embed_tokens.weight";
    const fusemm::Dims table_shape = checkpoint.shape(table);
    vocabulary_ = table_shape[0];
    x_ = zeros(checkpoint.dtype(table), {1, table_shape[1]});

    launches_.push_back(llama::embed().prepare({token_, weight(table)}, {x_}));
    add_layers(config, positions);
    const Argument head = weight(config.ties_embeddings() ? table : "lm_head.weight");
    launches_.push_back(llama::head(config).prepare({x_, weight("model.norm.weight"), head},
                                                    {next_token_, log_probability_}));
  }

  /// The launches read the token and its position from the device, so no step plans, compiles or allocates.
  Prediction step(std::int64_t token, std::int64_t position) {
    if (token >= vocabulary_) throw std::runtime_error("the model has no token " + std::to_string(token));
    copy_tensor({&token, DType::i64, {1}}, token_);
    copy_tensor({&position, DType::i64, {1}}, position_);
    for (const Launch& launch : launches_) launch();
    Prediction next;
    copy_tensor(next_token_, {&next.token, DType::i64, {1}});
    copy_tensor(log_probability_, {&next.log_probability, DType::f32, {1}});
    return next;
  }

 private:
  void add_layers(const LlamaConfig& config, std::int64_t positions) {
    std::vector<float> on_host = config.frequencies();
    const TensorView frequencies = zeros(DType::f32, {std::ssize(on_host)});
    copy_tensor({on_host.data(), DType::f32, frequencies.shape}, frequencies);
    const TensorView queries = zeros(x_.dtype, {config.heads(), config.head_size()});
    const TensorView attended = zeros(x_.dtype, {1, config.heads() * config.head_size()});

    LayerFunction project_qkv(llama::project_qkv(config));
    LayerFunction attend(llama::attend());
    LayerFunction project_output(llama::project_output());
    LayerFunction gated_mlp(llama::gated_mlp(config));
    for (std::int64_t layer = 0; layer < config.layers(); ++layer) {
      const auto w = [&](const std::string& name) {
        return weight("model.layers." + std::to_string(layer) + "." + name + ".weight");
      };
      const TensorView keys = zeros(x_.dtype, {config.key_heads(), positions, config.head_size()});
      const TensorView values = zeros(x_.dtype, keys.shape);
      launches_.push_back(
          project_qkv.bind({x_, w("input_layernorm"), w("self_attn.q_proj"), w("self_attn.k_proj"),
                            w("self_attn.v_proj"), frequencies, position_, keys, values},
                           {queries, keys, values}));
      launches_.push_back(attend.bind({queries, keys, values, position_}, {attended}));
      launches_.push_back(project_output.bind({x_, attended, w("self_attn.o_proj")}, {x_}));
      launches_.push_back(gated_mlp.bind(
          {x_, w("post_attention_layernorm"), w("mlp.gate_proj"), w("mlp.up_proj"), w("mlp.down_proj")},
          {x_}));
    }
  }

  Argument weight(const std::string& name) {
    if (!weights_.contains(name)) weights_.emplace(name, checkpoint_.read(name, device_));
    const fusemm::CheckpointTensor& tensor = weights_.at(name);
    if (const auto* quantized = std::get_if<fusemm::Quantized>(&tensor)) return *quantized;
    return std::get<fusemm::OwnedTensor>(tensor).view;
  }

  TensorView zeros(DType dtype, const fusemm::Dims& shape) {
    const TensorView view = buffers_.emplace_back(allocate_tensor(dtype, shape, device_)).view;
    std::size_t bytes = bits_of(dtype) / 8;
    for (const std::int64_t size : shape) bytes *= size;
    copy_tensor({std::vector<std::byte>(bytes).data(), dtype, shape}, view);
    return view;
  }

  fusemm::Checkpoint checkpoint_;
  fusemm::Device device_;
  std::map<std::string, fusemm::CheckpointTensor> weights_;
  std::vector<fusemm::OwnedTensor> buffers_;
  std::int64_t vocabulary_ = 0;
  TensorView x_;
  TensorView token_ = zeros(DType::i64, {1});
  TensorView position_ = zeros(DType::i64, {1});
  TensorView next_token_ = zeros(DType::i64, {1});
  TensorView log_probability_ = zeros(DType::f32, {1});
  std::vector<Launch> launches_;
};

std::int64_t whole_number(const std::string& word) {
  std::uint32_t number = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  if (error == std::errc() && end == word.data() + word.size()) return number;
  throw std::runtime_error("'" + word + "' is not a count or a token");
}

void run(const std::vector<std::string>& words) {
  if (words.size() < 4 || (words[1] != "cpu" && words[1] != "cuda"))
    throw std::runtime_error("usage: decode FOLDER cpu|cuda COUNT TOKEN...");
  std::vector<std::int64_t> tokens;
  for (std::size_t index = 3; index < words.size(); ++index) tokens.push_back(whole_number(words[index]));
  const std::int64_t positions = std::ssize(tokens) + whole_number(words[2]);

  const fusemm::Device device = words[1] == "cuda" ? fusemm::Device::cuda() : fusemm::Device::cpu();
  Decoder decoder(fusemm::Checkpoint(words[0]), device, positions);
  for (std::int64_t position = 0; position + 1 < positions; ++position) {
    const Prediction next = decoder.step(tokens[position], position);
    if (position + 1 < std::ssize(tokens)) continue;
    std::printf("%lld %.5f\n", static_cast<long long>(next.token), next.log_probability);
    tokens.push_back(next.token);
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
