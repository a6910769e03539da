#pragma once

// The prompt's product: tiles of fp16 activation rows times packed weights that are decoded in registers.

#include "backends/cuda/products.h"

namespace basalt::cuda::prompt {

inline constexpr int kSlotBytes = kStepColumns * sizeof(uint16_t);
inline constexpr int kSlotAlignment = 8;  // A tile starts on a multiple of this.

// Activation rows in fp16, each in a *slot* and under its own power of two, so that no value overflows.
//
// The data is [step][slot][64 values], so that a tile's step is one copy. Within a unit, 16-byte chunk c holds pair c
// of each of the four octets, which is the order in which a lane's own weights meet them in two tensor-core products.
// Chunks are then permuted by xor with slot % 8, which spreads a column of chunks over the banks.
struct HalfRows {
  std::byte* data = nullptr;
  float* scales = nullptr;  // What to multiply a slot's results by.
  int num_slots = 0;

  static HalfRows in_scratch(Queue& queue, int num_slots, int width) {
    return {queue.scratch<std::byte>(static_cast<size_t>(ceil_div(width, kStepColumns)) * num_slots * kSlotBytes),
            queue.scratch<float>(num_slots), num_slots};
  }

  constexpr std::byte* at(int step, int slot) const {
    return data + (static_cast<size_t>(step) * num_slots + slot) * kSlotBytes;
  }
};

// Results that only a later kernel of the same operation reads, as fp16 under their input rows' scales, [token][row].
// The inputs are below 2^14, so the numbers overflow only if a row's weights add up to over 2^12 in magnitude.
struct HalfResults {
  static constexpr float kShrink = 0x1p-10F;

  uint16_t* values = nullptr;
  const float* scales = nullptr;
  int rows = 0;  // Rounded up to whole tiles.

  static HalfResults in_scratch(Queue& queue, const HalfRows& input, const PackedMatrix& matrix) {
    const int rows = matrix.num_tiles() * kTileRows;
    return {queue.scratch<uint16_t>(static_cast<size_t>(input.num_slots) * rows), input.scales, rows};
  }
};

// silu(gate) * up
struct GatedRows {
  HalfResults gate;
  HalfResults up;
  int width = 0;
};

// Which slots the rows go to.
struct Placement {
  int num_rows = 0;  // Of each stream.
  // Row r has `copies` slots, listed from slots[r * copies]. Without a list, stream c of token t has slot
  // c * stream_slots + t.
  const int32_t* slots = nullptr;
  int copies = 1;
  int num_streams = 1;
  int stream_slots = 0;
  bool in_place = false;  // Whether a listed slot is also the number of its source row.
};

template <class Rows>
void convert(Queue& queue, const Rows& rows, const Placement& placement, const HalfRows& out);

// Consecutive slots that meet one matrix of a stack.
struct TokenTile {
  static constexpr int kStandIn = -1;

  int matrix;
  int first_slot;
  int size;
};

struct TokenTiles {
  int capacity = 0;                 // Of a listed tile, from `tile_capacity`.
  const TokenTile* list = nullptr;  // A result's token is then its slot.
  const int* count = nullptr;       // Of the list,
  int max_count = 0;                // and what the host knows of it.
  // With this, the second half of the targets stand in for the first, which have their shapes, in the tiles whose
  // matrix is kStandIn.
  bool has_stand_ins = false;
  // Without a list, tiles cover the tokens of a target's stream in order.
  int num_tokens = 0;
  int stream_slots = 0;
};

// How many tokens a listed tile holds, if each matrix meets about `group_size`.
int tile_capacity(const Queue& queue, int group_size);

// With `halves`, one for each target, the results go there and not to the targets' outputs.
void multiply(Queue& queue, const HalfRows& input, TokenTiles tiles, std::span<const Target> targets,
              std::span<const HalfResults> halves = {});

// Rows that are converted in order, and the tiles that cover them.
struct DenseInput {
  HalfRows rows;
  TokenTiles tiles;

  template <class Rows>
  static DenseInput of(Queue& queue, int num_tokens, const Rows& source, int num_streams = 1) {
    const int stream_slots = round_up(num_tokens, kSlotAlignment);
    const HalfRows rows = HalfRows::in_scratch(queue, num_streams * stream_slots, source.width);
    convert(queue, source, {.num_rows = num_tokens, .num_streams = num_streams, .stream_slots = stream_slots}, rows);
    return {rows, {.num_tokens = num_tokens, .stream_slots = stream_slots}};
  }
};

}  // namespace basalt::cuda::prompt
