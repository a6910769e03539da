#include "formats/tensor.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstring>

#include "base/fail.h"
#include "formats/list.h"

namespace basalt {
namespace {

template <class Format>
constexpr TypeInfo info_of() {
  if constexpr (Quantized<Format>) {
    return {Format::kType, Format::kName, Format::kCoding.block_size, sizeof(Format)};
  } else {
    return {Format::kType, Format::kName, 1, sizeof(Format)};
  }
}

template <class... Format>
constexpr auto infos_of(FormatList<Format...> /*list*/) {
  return std::array{info_of<Format>()...};
}

constexpr auto kTypes = infos_of(formats::All{});

template <class Predicate>
std::optional<Type> find_type(Predicate matches) {
  const auto* found = std::ranges::find_if(kTypes, matches);
  return found == kTypes.end() ? std::nullopt : std::optional(found->type);
}

template <class Format>
void decode_block(const Format& block, float* out) {
  if constexpr (Quantized<Format>) {
    constexpr Coding kCoding = Format::kCoding;
    for (int index = 0; index < kCoding.units_per_block(); ++index, out += kUnitSize) {
      const auto unit = block.unit(index);
      const auto values = integers<Format>(unit);
      const float d = unit.d.value() * kCoding.d_factor();
      const float dmin = unit.dmin.value();
      for (int i = 0; i < kUnitSize; ++i) {
        out[i] = d * static_cast<float>(unit.scale[i / 16]) * static_cast<float>(values[i]);
        if constexpr (kCoding.has_min) out[i] += dmin * static_cast<float>(unit.min[i / 16]);
      }
    }
  } else {
    *out = block.value();
  }
}

// A block of random bytes under a scale of about `magnitude`, with either sign.
template <class Format>
Format random_block(uint64_t seed, float magnitude) {
  const uint64_t draw = mix_bits(seed);
  const float uniform = static_cast<float>(static_cast<int32_t>(draw)) * 0x1p-31F;
  if constexpr (Quantized<Format>) {
    std::array<uint64_t, ceil_div(sizeof(Format), 8)> words{};
    for (size_t i = 0; i < words.size(); ++i) words[i] = mix_bits(draw + i);
    Format block{};
    std::memcpy(static_cast<void*>(&block), words.data(), sizeof block);

    const float d = magnitude * (uniform + std::copysign(0.5F, uniform));
    if constexpr (requires { block.d; }) {
      block.d = Half::from(d);
    } else {
      block.set_d(Half::from(d));
    }
    if constexpr (Format::kCoding.has_min) {
      // Centre the codes. Some formats add the stored number and some subtract it.
      block.dmin = Half::from(d * static_cast<float>((1 << Format::kCoding.code_bits) - 1) / 2);
      if (block.unit(0).dmin.bits == block.dmin.bits) block.dmin = -block.dmin;
    }
    return block;
  } else {
    return {Format::from(magnitude * uniform)};
  }
}

template <class Format>
float rms_at_magnitude_one() {
  constexpr int kBlockSize = info_of<Format>().block_size;
  constexpr int kSample = 16384;
  std::array<float, kBlockSize> weights{};
  double sum = 0;
  for (int i = 0; i < kSample / kBlockSize; ++i) {
    decode_block(random_block<Format>(i, 1), weights.data());
    for (const double weight : weights) sum += weight * weight;
  }
  return static_cast<float>(std::sqrt(sum / kSample));
}

}  // namespace

std::span<const TypeInfo> all_types() { return kTypes; }

const TypeInfo& type_info(Type type) {
  const auto* found = std::ranges::find(kTypes, type, &TypeInfo::type);
  if (found == kTypes.end()) fail("unknown weight type {}", static_cast<int>(type));
  return *found;
}

std::optional<Type> type_from_id(uint32_t gguf_id) {
  return find_type([&](const TypeInfo& info) { return static_cast<uint32_t>(info.type) == gguf_id; });
}

std::optional<Type> type_from_name(std::string_view name) {
  const auto same_letter = [](unsigned char given, unsigned char upper) { return std::toupper(given) == upper; };
  return find_type([&](const TypeInfo& info) { return std::ranges::equal(name, info.name, same_letter); });
}

size_t row_bytes(Type type, int64_t columns) {
  const TypeInfo& info = type_info(type);
  if (columns % info.block_size != 0) {
    fail("a row of {} needs a multiple of {} values, not {}", info.name, info.block_size, columns);
  }
  return static_cast<size_t>(columns / info.block_size) * info.block_bytes;
}

void decode(Type type, const std::byte* blocks, std::span<float> out) {
  formats::All::dispatch(type, [&]<class Format> {
    for (size_t i = 0; i < out.size(); i += info_of<Format>().block_size, blocks += sizeof(Format)) {
      Format block{};
      std::memcpy(static_cast<void*>(&block), blocks, sizeof block);
      decode_block(block, &out[i]);
    }
  });
}

void fill_random_blocks(Type type, uint64_t seed, float rms, std::span<std::byte> out) {
  formats::All::dispatch(type, [&]<class Format> {
    static const float kUnitRms = rms_at_magnitude_one<Format>();
    const uint64_t first = mix_bits(seed);
    for (size_t i = 0; i < out.size() / sizeof(Format); ++i) {
      const auto block = random_block<Format>(first + i, rms / kUnitRms);
      std::memcpy(&out[i * sizeof block], &block, sizeof block);
    }
  });
}

}  // namespace basalt
