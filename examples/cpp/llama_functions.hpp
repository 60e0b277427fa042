// The parts of a Llama model's decoding step, for one token. `x` is the residual stream, as [1, width].
#pragma once

#include <cmath>
#include <fusemm/fusemm.hpp>
#include <tuple>

#include "llama_config.hpp"

namespace llama {

using fusemm::DType;
using fusemm::Function;
using fusemm::Value;

inline Value as(DType dtype, const Value& x) { return x.dtype() == dtype ? x : cast(x, dtype); }

/// The weight may be quantized, and may then act as another type than the model's.
inline Value project(const Value& x, const Value& weight) { return linear(as(weight.dtype(), x), weight); }

inline Value normed(const Value& x, const Value& gain, double epsilon) {
  return rms_norm(x, {-1}, epsilon) * gain;
}

/// RoPE, on [heads, head size].
inline Value rotated(const Value& heads, const Value& angles) {
  const auto halves = chunk(heads, 2, -1);
  return fusemm::cat(
      {halves[0] * cos(angles) - halves[1] * sin(angles), halves[1] * cos(angles) + halves[0] * sin(angles)},
      -1);
}

/// Gives x.
inline Function embed() {
  return fusemm::jit([](const Value& token, const Value& table) { return embedding(token, table); });
}

/// Gives the queries, and writes one position of the caches, which are [key heads, positions, head size].
inline Function project_qkv(const LlamaConfig& config) {
  return fusemm::jit([epsilon = config.epsilon()](const Value& x, const Value& gain, const Value& wq,
                                                  const Value& wk, const Value& wv, const Value& frequencies,
                                                  const Value& position, const Value& keys,
                                                  const Value& values) {
    const Value h = normed(x, gain, epsilon);
    const Value angles = cast(position, DType::f32) * frequencies;
    const auto heads = [&](const Value& weight) { return reshape(project(h, weight), {-1, keys.size(-1)}); };
    const auto remember = [&](const Value& cache, const Value& rows) {
      return update(cache, index_copy(cache, 1, position, unsqueeze(as(cache.dtype(), rows), 1)));
    };
    return std::tuple{as(x.dtype(), rotated(heads(wq), angles)), remember(keys, rotated(heads(wk), angles)),
                      remember(values, heads(wv))};
  });
}

/// It reads the whole cache, so that no shape depends on the position. An engine has a kernel of its own
/// here.
inline Function attend() {
  return fusemm::jit([](const Value& queries, const Value& keys, const Value& values, const Value& position) {
    const Value groups = reshape(queries, {keys.size(0), -1, keys.size(-1)});
    const Value scores = matmul(groups, transpose(keys)) / std::sqrt(keys.size(-1));
    const Value weights = softmax(where(fusemm::arange(keys.size(1)) <= position, scores, -INFINITY), -1);
    return reshape(matmul(weights, values), {1, -1});
  });
}

/// Updates x.
inline Function project_output() {
  return fusemm::jit([](const Value& x, const Value& attended, const Value& weight) {
    return update(x, as(x.dtype(), x + project(attended, weight)));
  });
}

/// Updates x.
inline Function gated_mlp(const LlamaConfig& config) {
  return fusemm::jit([epsilon = config.epsilon()](const Value& x, const Value& gain, const Value& gate,
                                                  const Value& up, const Value& down) {
    const Value h = normed(x, gain, epsilon);
    return update(x, as(x.dtype(), x + project(silu(project(h, gate)) * project(h, up), down)));
  });
}

/// Gives the likeliest next token, and the logarithm of its probability.
inline Function head(const LlamaConfig& config) {
  return fusemm::jit([epsilon = config.epsilon()](const Value& x, const Value& gain, const Value& weight) {
    const Value logits = cast(project(normed(x, gain, epsilon), weight), DType::f32);
    return std::tuple{argmax(logits, {-1}), amax(logits, {-1}) - logsumexp(logits, {-1})};
  });
}

}  // namespace llama
