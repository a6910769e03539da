// From a file's layout to the packed one.

#include "backends/cuda/layout.cuh"

namespace basalt::cuda {
namespace {

constexpr int kThreads = 128;

struct Packing {
  const std::byte* source;
  size_t row_bytes;
  PackedMatrix shape;
  int64_t num_segments;  // Over all tiles of all matrices.
  std::byte* out;
};

// A warp packs one segment of one tile.
template <class Format>
__global__ void __launch_bounds__(kThreads) pack_kernel(const Packing job) {
  take_turn();
  const PackedMatrix& shape = job.shape;
  const int64_t index = int64_t{blockIdx.x} * num_warps() + warp_index();
  if (index >= job.num_segments) return;
  const int tile = index / shape.num_segments();
  const int first_step = index % shape.num_segments() * kSegmentSteps;
  const std::byte* matrix = job.source + job.row_bytes * shape.rows * (tile / shape.num_tiles());
  const int lane = lane_index();

#pragma unroll 1
  for (int step = first_step; step < min(first_step + kSegmentSteps, shape.num_steps()); ++step) {
    StepOf<Format> share{};
#pragma unroll 1
    for (int octet = 0; octet < kOctets; ++octet) {
      const int row = tile % shape.num_tiles() * kTileRows + lane / 4 * 2 + octet % 2;
      const int column = step * kStepColumns + octet / 2 * kUnitSize + lane % 4 * 8;
      if (row < shape.rows && column < shape.columns)
        share.gather(octet, &at<Format>(matrix + row * job.row_bytes), column);
    }
    share.store(job.out + static_cast<size_t>(tile) * shape.tile_bytes, step, lane);
  }
}

PackedMatrix shape_of(const TensorView& tensor) {
  PackedMatrix shape{
      .columns = static_cast<int>(tensor.columns), .rows = static_cast<int>(tensor.rows), .type = tensor.type};
  formats::All::dispatch(tensor.type, [&]<class Format> {
    using Share = StepOf<Format>;
    static_assert(Share::kSlabBytes % 16 == 0);
    shape.step_bytes = Share::kSlabBytes / Share::kSteps;
    shape.grid_bytes = Share::kGridEntries == 0 ? 0 : (Share::kGridEntries + 4) * sizeof(uint32_t);
    shape.quantized = Quantized<Format>;
  });
  shape.format = &type_info(tensor.type) - all_types().data();
  shape.tile_bytes = shape.num_steps() * shape.step_bytes;
  return shape;
}

}  // namespace

PackedMatrix PackedMatrix::of(const Device& device, const TensorView& shape, const std::byte* data) {
  PackedMatrix matrix = shape_of(shape);
  matrix.data = data;
  matrix.grid = device.grid(shape.type);
  return matrix;
}

size_t packed_bytes(const TensorView& shape) { return shape_of(shape).matrix_bytes() * shape.count; }

void pack(Queue& queue, const TensorView& tensor, std::byte* out) {
  const PackedMatrix shape = shape_of(tensor);
  const Packing job{tensor.data, row_bytes(tensor.type, tensor.columns), shape,
                    tensor.count * shape.num_tiles() * shape.num_segments(), out};
  const Grid grid{ceil_div(job.num_segments, kThreads / kWarpSize), kThreads};
  formats::All::dispatch(tensor.type, [&]<class Format> { queue.launch(pack_kernel<Format>, grid, job); });
}

}  // namespace basalt::cuda
