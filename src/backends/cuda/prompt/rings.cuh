#pragma once

// What a block of the prompt's product reads: its pieces of work, and for each a stream of activations and a stream of
// weights. One warp fetches each stream into a ring in shared memory, running on into the next piece.

#include "backends/cuda/prompt/fill.cuh"
#include "backends/cuda/prompt/tiling.h"

namespace basalt::cuda::prompt {

struct Piece {
  int part;
  int first_tile;  // Of the rows.
  int num_tiles;   // A multiple of kGroupWarps, and perhaps 0.
  int first_token;
  int first_step;
  int num_steps;
  TokenTile tokens;
};

// Pieces are numbered so that those which run together share their operands in the cache.
class Pieces {
 public:
  BASALT_DEVICE explicit Pieces(const Product& product) : product_(product) {}

  BASALT_DEVICE int count() const {
    const TokenTiles& tiles = product_.tiles;
    return (tiles.list == nullptr ? tiles.max_count * product_.num_splits : uniform(*tiles.count)) * padded_bands();
  }

  BASALT_DEVICE Piece operator[](unsigned index) const {
    const TokenTiles& tiles = product_.tiles;
    const unsigned cluster = product_.cluster;
    const unsigned bands = padded_bands();
    unsigned token_tile = index / bands;
    // Each wave shifts the bands by one, so that no block always gets the tallest.
    unsigned band = (index + token_tile * bands / gridDim.x * cluster) % bands;
    if (tiles.list == nullptr) {
      const unsigned first = token_tile / kTilesTogether * kTilesTogether;
      const unsigned width = min(kTilesTogether, tiles.max_count * product_.num_splits - first);
      const unsigned place = (index - first * bands) / cluster;
      token_tile = first + place % width;
      band = place / width * cluster + index % cluster;
    }

    int number = product_.num_parts - 1;
    while (product_.parts[number].first_band > band) --number;
    const Product::Part& part = product_.parts[number];
    const unsigned num_groups = ceil_div(part.target.matrix.num_tiles(), kGroupWarps);
    const auto first_tile = [&](int of_band) {
      return static_cast<int>(min(of_band - part.first_band, part.num_bands) * num_groups / part.num_bands) *
             kGroupWarps;
    };
    Piece piece = {number, first_tile(band), first_tile(band + 1) - first_tile(band)};
    if (tiles.list == nullptr) {
      const int split = token_tile / tiles.max_count;
      const int token = (token_tile - split * tiles.max_count) * tiles.capacity;
      piece.first_token = split * tiles.num_tokens + token;
      piece.first_step = split * product_.split_steps;
      piece.tokens = {0, part.target.stream * tiles.stream_slots + token,
                      min(tiles.capacity, tiles.num_tokens - token)};
    } else {
      const TokenTile tile = tiles.list[token_tile];
      piece.tokens = {uniform(tile.matrix), uniform(tile.first_slot), uniform(tile.size)};
      piece.first_token = piece.tokens.first_slot;
      if (piece.tokens.matrix == TokenTile::kStandIn) {
        piece.part += product_.num_parts;
        piece.tokens.matrix = 0;
      }
    }
    piece.num_steps = min(product_.split_steps, product_.num_steps - piece.first_step);
    return piece;
  }

 private:
  static constexpr unsigned kTilesTogether = 8;

  BASALT_DEVICE int padded_bands() const { return product_.num_bands + (product_.num_bands & product_.cluster - 1); }

  const Product& product_;
};

struct RingBarriers {
  Barrier full[kMaxStages];
  Barrier empty[kMaxStages];
};

// The start of shared memory.
struct Control {
  RingBarriers activations;
  RingBarriers weights;
  Piece pieces[kMaxStages];  // A piece's first stage of weights announces it.

  BASALT_DEVICE static Control& get() { return at<Control>(dynamic_shared()); }
};
static_assert(sizeof(Control) <= kControlBytes);

// A warp's place in a ring.
struct Cursor {
  int stage = 0;
  int parity = 0;

  BASALT_DEVICE std::byte* data(const RingPlan& ring) const {
    return dynamic_shared() + ring.offset + stage * ring.stage_bytes;
  }

  BASALT_DEVICE void advance(const RingPlan& ring) {
    if (++stage != ring.num_stages) return;
    stage = 0;
    parity ^= 1;
  }
};

// Every lane that reads a stage releases it; for the tensor cores, one lane of a warp does so in each block.
template <BlockShape kShape>
BASALT_DEVICE void init_rings(const Product& product) {
  Control& control = Control::get();
  if (const int stage = warp_index(); stage < kMaxStages && lane_index() == 0) {
    control.activations.full[stage].init_for_copies(product.bulk);
    control.activations.empty[stage].init(kShape.warps * (kShape.wgmma ? product.cluster : kWarpSize));
    control.weights.full[stage].init_for_copies(product.bulk);
    control.weights.empty[stage].init(kShape.warps * kWarpSize);
    fence_bulk_copies();
  }
  if (product.cluster > 1) return sync_cluster();
  __syncthreads();
}

template <BlockShape kShape>
BASALT_DEVICE void fetch_activations(const Product& product) {
  RingBarriers& barriers = Control::get().activations;
  const Pieces pieces(product);
  take_turn();
  Cursor cursor;
  for (int index = blockIdx.x, count = pieces.count(); index < count; index += gridDim.x) {
    const Piece piece = pieces[index];
    const int size_bytes = round_up(piece.tokens.size, kSlotAlignment) * kSlotBytes;
#pragma unroll 1
    for (int step = 0; step < piece.num_steps; step += kShape.stage_steps, cursor.advance(product.activations)) {
      barriers.empty[cursor.stage].wait(cursor.parity ^ 1);
      Fill fill(barriers.full[cursor.stage], kShape.wgmma || product.bulk);
#pragma unroll
      for (int i = 0; i < kShape.stage_steps && step + i < piece.num_steps; ++i) {
        std::byte* to = cursor.data(product.activations) + i * kShape.step_bytes();
        const std::byte* from = product.input.at(piece.first_step + step + i, piece.tokens.first_slot);
        product.cluster == 1 ? fill.copy(to, from, size_bytes) : fill.copy_shared(to, from, size_bytes);
      }
      fill.finish();
    }
  }
}

template <BlockShape kShape>
BASALT_DEVICE void fetch_weights(const Product& product) {
  Control& control = Control::get();
  const bool read_once = product.tiles.list != nullptr || product.tiles.max_count == 1;
  const Pieces pieces(product);
  if (product.tiles.list != nullptr) await_earlier_kernels();
  Cursor cursor;
  for (int index = blockIdx.x, count = pieces.count(); index < count; index += gridDim.x) {
    const Piece piece = pieces[index];
    const Product::Part& part = product.parts[piece.part];
    const PackedMatrix& matrix = part.target.matrix;
    const int num_tiles = min(piece.num_tiles, matrix.num_tiles() - piece.first_tile);
    const std::byte* weights =
        matrix.tile(piece.first_tile, piece.tokens.matrix) + piece.first_step * matrix.step_bytes;
    const int num_steps = piece.num_steps;
#pragma unroll 1
    for (int step = 0; step < num_steps; step += part.stage_steps, cursor.advance(product.weights)) {
      control.weights.empty[cursor.stage].wait(cursor.parity ^ 1);
      if (step == 0 && lane_index() == 0) control.pieces[cursor.stage] = piece;
      __syncwarp();
      Fill fill(control.weights.full[cursor.stage], kShape.wgmma || product.bulk);
      std::byte* to = cursor.data(product.weights);
      const std::byte* from = weights + step * matrix.step_bytes;
      const int size_bytes = min(part.stage_steps, num_steps - step) * matrix.step_bytes;
#pragma unroll 1
      for (int tile = 0; tile < num_tiles; ++tile, to += product.warp_bytes, from += matrix.tile_bytes)
        fill.copy(to, from, size_bytes, read_once);
      fill.finish();
    }
  }
}

// A multiplying warp's end of both rings.
template <BlockShape kShape>
class Reader {
 public:
  BASALT_DEVICE explicit Reader(const Product& product) : product_(product) {}

  BASALT_DEVICE Piece next_piece() {
    await_weights();
    Piece piece = Control::get().pieces[weights_.stage];
    piece.part = uniform(piece.part);
    piece.tokens.size = uniform(piece.tokens.size);
    num_steps_ = uniform(piece.num_steps);
    stage_steps_ = product_.parts[piece.part].stage_steps;
    return piece;
  }

  // Calls `body(weights, left)` for each run of kSteps in the piece, with the warp's own weights, of which a run has
  // `run_bytes`, and the number of steps that are left.
  template <int kSteps, class Body>
  BASALT_DEVICE void for_each_run(int run_bytes, Body body) {
    const int own = uniform_warp_index() * product_.warp_bytes;
    int left = num_steps_;
#pragma unroll 1
    do {
      await_weights();
      const std::byte* weights = weights_.data(product_.weights) + own;
      const int left_after = max(left - stage_steps_, 0);
#pragma unroll 1
      do {
        body(weights, left);
        weights += run_bytes;
        left -= kSteps;
      } while (left > left_after);
      Control::get().weights.empty[weights_.stage].arrive();
      weights_.advance(product_.weights);
    } while (left > 0);
  }

  // Returns the next stage of activations, which the warp holds until it releases it.
  BASALT_DEVICE unsigned acquire() {
    const unsigned stage = activations_.stage;
    Control::get().activations.full[stage].wait(activations_.parity);
    activations_.advance(product_.activations);
    return stage;
  }

  BASALT_DEVICE void release(unsigned stage) const {
    Barrier& empty = Control::get().activations.empty[stage];
    if constexpr (kShape.wgmma) {
      if (lane_index() < product_.cluster) empty.arrive_in_block(lane_index());
    } else {
      empty.arrive();
    }
  }

 private:
  BASALT_DEVICE void await_weights() const { Control::get().weights.full[weights_.stage].wait(weights_.parity); }

  const Product& product_;
  Cursor activations_;
  Cursor weights_;
  int num_steps_;
  int stage_steps_;
};

}  // namespace basalt::cuda::prompt
