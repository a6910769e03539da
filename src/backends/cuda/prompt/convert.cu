// From float32 rows to HalfRows, with the norm or the activation on the way.

#include <algorithm>

#include "backends/cuda/prompt/results.cuh"
#include "backends/cuda/reduce.cuh"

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
__global__ void __launch_bounds__(kMaxThreads, std::is_same_v<Rows, LowRankRows> ? 2 : 3)
    convert_kernel(const __grid_constant__ Conversion<Rows> job) {
  take_turn();
  const Rows& rows = job.rows;
  const Placement& placement = job.placement;
  const int token = placement.in_place ? placement.slots[blockIdx.x] : blockIdx.x;
  const int stream = blockIdx.y;
  const int stride = blockDim.x * 8;

  float squares = 0;
  const auto values = [&](int column) {
    if (column >= rows.width) return Octet{};
    const Octet x = load(rows, locate(rows, token, stream, column));
    const Octet gain = load_gains(rows, stream, column);
    squares += x.dot(x);
    return Octet::from([&](int i) { return x.at[i] * gain.at[i]; });
  };

  Octet held[kHeld];
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    held[i] = values(threadIdx.x * 8 + i * stride);
    largest = max(largest, held[i].largest_bits());
  }
#pragma unroll 1
  for (int column = threadIdx.x * 8 + kHeld * stride; column < rows.width; column += stride)
    largest = max(largest, values(column).largest_bits());

  __shared__ float2 of_warp[kMaxThreads / kWarpSize];
  const float2 own = {__uint_as_float(__reduce_max_sync(kAllLanes, largest)),
                      has_norm(rows) ? reduce_lanes(squares, Sum{}) : 0};
  if (lane_index() == 0) of_warp[warp_index()] = own;
  __syncthreads();
  float2 total = {};
#pragma unroll 1
  for (int warp = 0; warp < num_warps(); ++warp)
    total = {max_or_nan(total.x, of_warp[warp].x), total.y + of_warp[warp].y};

  // The largest value lands in [2^13, 2^14).
  const int exponent = min(max(exponent_of(total.x) - 13, -126), 126);
  const float shrink = power_of_two(-exponent);
  float factor = 1;
  if constexpr (std::is_same_v<Rows, PlainRows>) {
    if (has_norm(rows)) factor = inverse_rms(total.y, rows.width, rows.norm.epsilon);
    if (rows.factors != nullptr && threadIdx.x == 0) rows.factors[token * gridDim.y + stream] = factor;
  }

  const auto slot_of = [&](int copy) {
    if (placement.slots != nullptr) return placement.slots[blockIdx.x * placement.copies + copy];
    return stream * placement.stream_slots + token;
  };
  const int padded_width = round_up(rows.width, kStepColumns);
  const auto store = [&](int column, const Octet& x) {
    const uint4 chunk = transpose_pairs(round_to_halves(Octet::from([&](int i) { return x.at[i] * shrink; })));
    if (column >= padded_width) return;
#pragma unroll 1
    for (int copy = 0; copy < placement.copies; ++copy) {
      const int slot = slot_of(copy);
      at<uint4>(job.out.at(column / kStepColumns, slot) + ((column / 8 ^ slot) & 7) * 16) = chunk;
    }
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) store(threadIdx.x * 8 + i * stride, held[i]);
#pragma unroll 1
  for (int first = kHeld * stride; first < padded_width; first += stride)
    store(first + threadIdx.x * 8, values(first + threadIdx.x * 8));
  if (threadIdx.x < placement.copies) job.out.scales[slot_of(threadIdx.x)] = power_of_two(exponent) * factor;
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
