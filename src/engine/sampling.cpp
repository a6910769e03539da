#include "engine/sampling.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/fail.h"

namespace basalt {
namespace {

void validate(const Sampling& sampling, std::string_view whose) {
  const auto require = [&](bool holds, std::string_view name, float value, std::string_view requirement) {
    if (!holds || !std::isfinite(value)) fail("{} {} is {}, but must be {}", whose, name, value, requirement);
  };
  require(sampling.temperature >= 0, "temperature", sampling.temperature, "0 or more");
  require(sampling.top_k >= 0, "top-k", static_cast<float>(sampling.top_k), "0 or more");
  require(sampling.top_p >= 0 && sampling.top_p <= 1, "top-p", sampling.top_p, "0 to 1");
  require(sampling.min_p >= 0 && sampling.min_p <= 1, "min-p", sampling.min_p, "0 to 1");
  require(sampling.repeat_penalty > 0, "repeat penalty", sampling.repeat_penalty, "above 0");
  require(true, "presence penalty", sampling.presence_penalty, "a finite number");
  require(true, "frequency penalty", sampling.frequency_penalty, "a finite number");
}

uint64_t random_seed() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

}  // namespace

Sampling read_sampling(const gguf::Metadata& metadata) {
  Sampling sampling;
  const auto read = [&](std::string_view key, float& value) {
    value = static_cast<float>(metadata.real(str("general.sampling.{}", key), value));
  };
  read("temp", sampling.temperature);
  read("top_p", sampling.top_p);
  read("min_p", sampling.min_p);
  read("penalty_repeat", sampling.repeat_penalty);
  // Some files turn top-k off with -1.
  sampling.top_k =
      static_cast<int>(std::clamp<int64_t>(metadata.integer("general.sampling.top_k", sampling.top_k), 0, INT32_MAX));
  validate(sampling, "the model file's default");
  return sampling;
}

SamplingRule make_rule(const Sampling& sampling) {
  validate(sampling, "the");
  return {
      .temperature = sampling.temperature,
      .top_k = sampling.top_k,
      .top_p = sampling.top_p,
      .min_p = sampling.min_p,
      .repeat_penalty = sampling.repeat_penalty,
      .presence_penalty = sampling.presence_penalty,
      .frequency_penalty = sampling.frequency_penalty,
      .seed = sampling.seed ? *sampling.seed : random_seed(),
  };
}

}  // namespace basalt
