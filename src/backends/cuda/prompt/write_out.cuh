#pragma once

// A warp's results go straight from its registers to global memory, and nothing waits for them: a value that is added
// to gets one addition, which the cache does. The writes are predicated, since branches around them cost more than
// they.

#include "backends/cuda/prompt/rings.cuh"

namespace basalt::cuda::prompt {

template <BlockShape kShape>
using Sums = float[kShape.max_tokens() / 2];  // [token / 8][row 2g or 2g + 1][token 2t or 2t + 1]

// clang-format off
#define BASALT_WRITE_IF(instruction, ...) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p " instruction ";}" ::"r"(int{wanted}), "l"(to), __VA_ARGS__)
BASALT_DEVICE void store_if(bool wanted, void* to, uint32_t y) { BASALT_WRITE_IF("st.global.b32 [%1], %2", "r"(y)); }
BASALT_DEVICE void store_if(bool wanted, void* to, float2 y) { BASALT_WRITE_IF("st.global.v2.f32 [%1], {%2, %3}", "f"(y.x), "f"(y.y)); }
BASALT_DEVICE void add_if(bool wanted, void* to, float y) { BASALT_WRITE_IF("red.global.add.f32 [%1], %2", "f"(y)); }
BASALT_DEVICE void add_if(bool wanted, void* to, float2 y) {
#if __CUDA_ARCH__ >= 900
  BASALT_WRITE_IF("red.global.add.v2.f32 [%1], {%2, %3}", "f"(y.x), "f"(y.y));
#else
  add_if(wanted, to, y.x);
  add_if(wanted, &at<float>(to) + 1, y.y);
#endif
}
#undef BASALT_WRITE_IF
// clang-format on

// A number for each token of a tile, spread over the lanes.
template <BlockShape kShape>
struct TokenFactors {
  float own[kShape.max_tokens() / kWarpSize];

  template <class Factor>
  BASALT_DEVICE TokenFactors(int num_tokens, Factor factor) {
#pragma unroll
    for (int i = 0; i < std::size(own); ++i) own[i] = factor(min(i * kWarpSize + lane_index(), num_tokens - 1), i);
  }

  // That of token `first` + 2t.
  BASALT_DEVICE float operator()(int first) const {
    return __shfl_sync(kAllLanes, own[first / kWarpSize], first % kWarpSize + lane_index() % 4 * 2);
  }
};

// Calls `write(wanted, to, y)` with the lane's two rows for each of its tokens, times their factor. `out` is their
// place for the tile's first token, and `stride` leads to the next.
template <BlockShape kShape, class T, class Factor, class Write>
BASALT_DEVICE void for_each_pair(const Sums<kShape>& sums, int num_tokens, bool has_rows, T* out, int stride,
                                 const Factor& factor, Write write) {
  constexpr int kBatch = kShape == kTall ? 16 : 32;
  const int own = lane_index() % 4 * 2;
  // The vote keeps the compiler from working out every predicate ahead of the loop over streams, and storing them.
  const int limit = uniform(num_tokens) * has_rows - own;
  const unsigned stride_bytes = stride * sizeof(T);
  std::byte* start = &at<std::byte>(out + own * stride);
  compute_now(start);
#pragma unroll
  for (unsigned first = 0; first < kShape.max_tokens(); first += 8) {
    if (first % kBatch == 0 && first >= num_tokens) break;
#pragma unroll
    for (unsigned i = 0; i < 2; ++i) {
      const float times = factor(first + i);
      write(static_cast<int>(first + i) < limit, start + uint64_t{stride_bytes} * (first + i),
            float2{sums[first / 2 + i] * times, sums[first / 2 + 2 + i] * times});
    }
  }
}

template <BlockShape kShape>
BASALT_DEVICE void write_out(const Sums<kShape>& sums, const Product::Part& part, const Piece& piece,
                             const TokenFactors<kShape>& scales) {
  const int num_tokens = piece.tokens.size;
  const size_t first_token = piece.first_token;
  const int rows = part.target.matrix.rows;
  const int row = (piece.first_tile + warp_index()) * kTileRows + lane_index() / 4 * 2;
  if (const HalfResults& halves = part.halves; halves.values != nullptr) {
    return for_each_pair<kShape>(
        sums, num_tokens, row < rows, halves.values + first_token * halves.rows + row, halves.rows,
        [](int) { return HalfResults::kShrink; },
        [](bool wanted, void* to, float2 y) { store_if(wanted, to, bits_of(__float22half2_rn(y))); });
  }

  const Output& output = part.target.output;
  const int stride = output.num_streams * rows;
#pragma unroll 1
  for (int stream = 0; stream < output.num_streams; ++stream) {
    const TokenFactors<kShape> factors(num_tokens, [&](int token, int i) {
      if (output.weights == nullptr) return scales.own[i];
      return scales.own[i] * output.weights[(first_token + token) * output.num_streams + stream];
    });
    const auto write = [&](auto how) {
      for_each_pair<kShape>(sums, num_tokens, row < rows, output.values + first_token * stride + stream * rows + row,
                            stride, factors, how);
    };
    const bool adds = output.mode == Output::Mode::kAdd;
    if (rows % 2 != 0) {
      write([&](bool wanted, std::byte* to, float2 y) {
        for (int i = 0; i < 2; ++i) {
          store_if(wanted && row + i < rows && !adds, to + 4 * i, __float_as_uint(i == 0 ? y.x : y.y));
          add_if(wanted && row + i < rows && adds, to + 4 * i, i == 0 ? y.x : y.y);
        }
      });
    } else if (adds) {
      write([](bool wanted, void* to, float2 y) { add_if(wanted, to, y); });
    } else {
      write([](bool wanted, void* to, float2 y) { store_if(wanted, to, y); });
    }
  }
}

}  // namespace basalt::cuda::prompt
