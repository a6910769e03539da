#include "ops/compare.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/fail.h"

namespace basalt::parity {
namespace {

using Words = std::span<const uint32_t>;

constexpr double kOutlierFactor = 5;
constexpr int kFewestForScale = 32;  // Narrower rows are measured against the whole output.

double number(uint32_t word) { return std::bit_cast<float>(word); }

Words row_of(const Result& result, int token) {
  return Words(result.words).subspan(static_cast<size_t>(token % result.num_tokens()) * result.width, result.width);
}

double finite_rms(Words words) {
  double sum = 0;
  for (const uint32_t word : words) sum += std::isfinite(number(word)) ? number(word) * number(word) : 0;
  return std::sqrt(sum / static_cast<double>(words.size()));
}

std::string show(const Result& result, uint32_t word) {
  if (word == kPoison) return "poison";
  if (result.kind == Result::Kind::kNumbers) return str("{}", std::bit_cast<float>(word));
  return str("{}", static_cast<int32_t>(word));
}

// Describes the values for which `is_bad(got, expected, token)` holds.
template <class IsBad>
std::string describe_bad(const Result& got, const Result& expected, int num_tokens, IsBad is_bad) {
  std::string first;
  size_t count = 0;
  for (int token = 0; token < num_tokens; ++token) {
    const Words ours = row_of(got, token);
    const Words theirs = row_of(expected, token);
    for (int i = 0; i < got.width; ++i) {
      if (!is_bad(ours[i], theirs[i], token) || count++ > 0) continue;
      first = str("{}[{}][{}] is {}, not {}", got.name, token, i, show(got, ours[i]), show(got, theirs[i]));
    }
  }
  return count == 0 ? "" : str("{} ({} of {}x{} bad)", first, count, num_tokens, got.width);
}

std::string compare_bits(const Result& got, const Result& expected, int num_tokens) {
  return describe_bad(got, expected, num_tokens, [&](uint32_t ours, uint32_t theirs, int /*token*/) {
    return ours != theirs &&
           (got.kind != Result::Kind::kNumbers || !std::isnan(number(ours)) || !std::isnan(number(theirs)));
  });
}

std::string compare_numbers(const Result& got, const Result& expected) {
  std::vector<double> scales(expected.num_tokens(), finite_rms(expected.words));
  if (got.width >= kFewestForScale) {
    for (int token = 0; token < expected.num_tokens(); ++token) scales[token] = finite_rms(row_of(expected, token));
  }
  double sum = 0;
  const auto is_outlier = [&](uint32_t ours, uint32_t theirs, int token) {
    if (std::isnan(number(theirs))) return !std::isnan(number(ours)) || ours == kPoison;
    if (number(ours) == number(theirs)) return false;
    const double scale = std::max(scales[token % scales.size()], std::abs(number(theirs)));
    const double error = std::abs(number(ours) - number(theirs)) / scale;
    sum += error * error;
    return std::isnan(error) || error > kOutlierFactor * got.tolerance;
  };
  const std::string outliers = describe_bad(got, expected, got.num_tokens(), is_outlier);
  const double error = std::sqrt(sum / static_cast<double>(got.words.size()));
  if (outliers.empty() && error <= got.tolerance) return "";
  return str("{}, error {:.2g} of {:.2g} allowed", outliers.empty() ? got.name : outliers, error, got.tolerance);
}

std::string compare_blocks(const Result& got, const Result& expected) {
  int num_swapped = 0;
  for (int token = 0; token < got.num_tokens(); ++token) {
    const Words ours = row_of(got, token);
    const Words theirs = row_of(expected, token);
    if (std::ranges::equal(ours, theirs)) continue;
    std::vector<uint32_t> missing;
    std::ranges::set_difference(theirs, ours, std::back_inserter(missing));
    const auto num_blocks = static_cast<uint32_t>((got.first_position + token + 1) / got.block_size);
    const bool is_swap = missing.size() == 1 && ours.back() < num_blocks &&
                         std::ranges::adjacent_find(ours, std::greater_equal()) == ours.end();
    if (!is_swap || ++num_swapped > got.tolerance * got.num_tokens()) {
      return str("token {} lacks {} blocks after {} swaps; {}", token, missing.size(), num_swapped,
                 compare_bits(got, expected, got.num_tokens()));
    }
  }
  return "";
}

template <class Compare>
std::string first_failure(const Results& got, const Results& expected, Compare compare) {
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::string failure = compare(got[i], expected[i]); !failure.empty()) return failure;
  }
  return "";
}

}  // namespace

std::string far_from(const Results& got, const Results& expected) {
  return first_failure(got, expected, [](const Result& ours, const Result& theirs) {
    if (ours.kind == Result::Kind::kNumbers) return compare_numbers(ours, theirs);
    if (ours.kind == Result::Kind::kBlocks) return compare_blocks(ours, theirs);
    return compare_bits(ours, theirs, ours.num_tokens());
  });
}

std::string differs_from(const Results& got, const Results& expected) {
  return first_failure(got, expected, [](const Result& ours, const Result& theirs) {
    return compare_bits(ours, theirs, std::min(ours.num_tokens(), theirs.num_tokens()));
  });
}

}  // namespace basalt::parity
