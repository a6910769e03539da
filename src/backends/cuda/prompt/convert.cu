// From float32 rows to HalfRows, with the norm or the activation on the way.

#include <algorithm>

#include "backends/cuda/prompt/tiled.h"
#include "backends/cuda/reduce.cuh"
#include "backends/cuda/rows.cuh"

namespace basalt::cuda::prompt {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kHeld = 2;  // Octets that a thread keeps between the two passes. It reads any others again.

template <class Rows>
struct Conversion {
  Rows rows;
  Placement placement;
  HalfRows out;
};

// Lane t of each four comes with pairs 0 to 3 of its octet, and leaves with pair t of each of the four octets.
BASALT_DEVICE uint4 transpose_pairs(uint4 pairs) {
  const auto exchange = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = (lane_index() & distance) != 0;
    const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  exchange(pairs.x, pairs.y, 1);
  exchange(pairs.z, pairs.w, 1);
  exchange(pairs.x, pairs.z, 2);
  exchange(pairs.y, pairs.w, 2);
  return pairs;
}

// A block converts one row. The norm's factor goes into the slot's scale, so one pass finds it and the largest value.
template <class Rows>
__global__ void __launch_bounds__(kMaxThreads) convert_kernel(const __grid_constant__ Conversion<Rows> job) {
  take_turn();
  const Rows& rows = job.rows;
  const Placement& placement = job.placement;
  const int token = placement.in_place ? placement.slots[blockIdx.x] : blockIdx.x;
  const int stream = blockIdx.y;
  const int stride = blockDim.x * 8;

  float squares = 0;
  const auto values = [&](int column) {
    if (column >= rows.width) return Octet{};
    const Octet x = load(rows, token, stream, column);
    if constexpr (kMayHaveNorm<Rows>) {
      if (rows.norm.gain != nullptr) {
        squares += x.dot(x);
        const Octet gain = load_gains(rows, stream, column);
        return Octet::from([&](int i) { return x.at[i] * gain.at[i]; });
      }
    }
    return x;
  };

  Octet held[kHeld];
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    held[i] = values(threadIdx.x * 8 + i * stride);
    largest = max(largest, held[i].largest_bits());
  }
  for (int column = threadIdx.x * 8 + kHeld * stride; column < rows.width; column += stride)
    largest = max(largest, values(column).largest_bits());

  // The largest value lands in [2^13, 2^14).
  const int exponent = min(max(exponent_of(__uint_as_float(reduce_block(largest, Max{}))) - 13, -126), 126);
  const float shrink = power_of_two(-exponent);
  float scale = power_of_two(exponent);
  if constexpr (kMayHaveNorm<Rows>) {
    if (rows.norm.gain != nullptr) {
      const float factor = inverse_rms(reduce_block(squares, Sum{}), rows.width, rows.norm.epsilon);
      if (rows.factors != nullptr && threadIdx.x == 0) rows.factors[token * gridDim.y + stream] = factor;
      scale *= factor;
    }
  }

  const auto slot_of = [&](int copy) {
    if (placement.slots != nullptr) return placement.slots[blockIdx.x * placement.copies + copy];
    return stream * placement.stream_slots + token;
  };
  const int padded_width = round_up(rows.width, kStepColumns);
  const auto store = [&](int column, const Octet& x) {
    const uint4 chunk = transpose_pairs(round_to_halves(Octet::from([&](int i) { return x.at[i] * shrink; })));
    if (column >= padded_width) return;
    for (int copy = 0; copy < placement.copies; ++copy) {
      const int slot = slot_of(copy);
      at<uint4>(job.out.at(column / kStepColumns, slot) + ((column / 8 ^ slot) & 7) * 16) = chunk;
    }
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) store(threadIdx.x * 8 + i * stride, held[i]);
  for (int first = kHeld * stride; first < padded_width; first += stride)
    store(first + threadIdx.x * 8, values(first + threadIdx.x * 8));
  if (threadIdx.x < placement.copies) job.out.scales[slot_of(threadIdx.x)] = scale;
}

}  // namespace

template <class Rows>
void convert(Queue& queue, const Rows& rows, const Placement& placement, const HalfRows& out) {
  const int threads = std::min(round_up(ceil_div(rows.width, 8 * kHeld), kWarpSize), kMaxThreads);
  queue.launch(convert_kernel<Rows>, {dim3(placement.num_rows, placement.num_streams), threads},
               {rows, placement, out});
}

template void convert(Queue&, const PlainRows&, const Placement&, const HalfRows&);
template void convert(Queue&, const LowRankRows&, const Placement&, const HalfRows&);
template void convert(Queue&, const GatedRows&, const Placement&, const HalfRows&);

}  // namespace basalt::cuda::prompt
