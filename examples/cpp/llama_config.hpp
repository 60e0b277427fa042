// What a decoding step needs from the config.json of a Llama model.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <fusemm/fusemm.hpp>
#include <numbers>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

class LlamaConfig {
 public:
  /// Refuses a model that would run, and give wrong numbers.
  explicit LlamaConfig(const fusemm::Checkpoint& checkpoint) : checkpoint_(checkpoint) {
    if (setting("model_type") != "llama") throw std::runtime_error("this example runs only model_type llama");
    if (setting("hidden_act").value_or("silu") != "silu" || setting("attention_bias") == "true" ||
        setting("mlp_bias") == "true") {
      throw std::runtime_error("this example runs only SiLU, and projections without a bias");
    }
  }

  [[nodiscard]] std::int64_t layers() const { return count("num_hidden_layers"); }
  [[nodiscard]] std::int64_t heads() const { return count("num_attention_heads"); }
  [[nodiscard]] std::int64_t key_heads() const {
    return setting("num_key_value_heads") ? count("num_key_value_heads") : heads();
  }
  [[nodiscard]] std::int64_t head_size() const {
    return setting("head_dim") ? count("head_dim") : count("hidden_size") / heads();
  }
  [[nodiscard]] double epsilon() const { return number("rms_norm_eps"); }
  [[nodiscard]] bool ties_embeddings() const { return setting("tie_word_embeddings") == "true"; }

  /// RoPE's angle for each pair of a head's columns, at position 1.
  [[nodiscard]] std::vector<float> frequencies() const {
    const std::string type = setting(rope("rope_type")).value_or(setting(rope("type")).value_or("default"));
    if (type != "default" && type != "llama3")
      throw std::runtime_error("this example lacks RoPE of type " + type);
    const double base = setting(rope("rope_theta")) ? number(rope("rope_theta")) : 10'000;
    std::vector<float> all;
    for (std::int64_t column = 0; column < head_size(); column += 2) {
      const double frequency =
          std::pow(base, -static_cast<double>(column) / static_cast<double>(head_size()));
      all.push_back(static_cast<float>(type == "llama3" ? stretched(frequency) : frequency));
    }
    return all;
  }

 private:
  /// Llama 3.1 slows the pairs that turn only a few times within its original context.
  [[nodiscard]] double stretched(double frequency) const {
    const double turns =
        frequency * number(rope("original_max_position_embeddings")) / (2 * std::numbers::pi);
    const double low = number(rope("low_freq_factor"));
    const double kept = std::clamp((turns - low) / (number(rope("high_freq_factor")) - low), 0.0, 1.0);
    return std::lerp(frequency / number(rope("factor")), frequency, kept);
  }

  /// The full name of a setting of RoPE. Versions of transformers keep them in different places.
  [[nodiscard]] std::string rope(const std::string& name) const {
    for (const char* holder : {"rope_parameters.", "rope_scaling."}) {
      if (setting(holder + name)) return holder + name;
    }
    return name;
  }

  [[nodiscard]] std::optional<std::string> setting(const std::string& name) const {
    const auto found = checkpoint_.settings().find(name);
    return found == checkpoint_.settings().end() ? std::nullopt : std::optional(found->second);
  }

  [[nodiscard]] double number(const std::string& name) const {
    double value = 0;
    if (std::istringstream(setting(name).value_or("")) >> value && value > 0) return value;
    throw std::runtime_error("config.json has no positive number for " + name);
  }

  [[nodiscard]] std::int64_t count(const std::string& name) const {
    return std::llround(std::ceil(number(name)));
  }

  fusemm::Checkpoint checkpoint_;
};
