// The kernel that does all of a window's products.
//
// It lasts microseconds, and a step launches it hundreds of times. It is one kernel for all jobs, so that the code that
// a layer runs fits the instruction cache. Its warps have two roles, which keep bookkeeping off the path from the
// previous kernel's end to this one's:
//
//   - Multiplying warps copy their first items' weights into shared memory while the previous kernel still runs. Then
//     they prepare the input together, multiply, and leave partial sums in shared memory.
//   - Finishing warps get ready to write a round of tasks meanwhile, and then add up its partial sums.

#include "backends/cuda/window/items.cuh"
#include "backends/cuda/window/kernel.cuh"

namespace basalt::cuda::window {
namespace {

// The multiplying warps start a copy to shared memory.
BASALT_DEVICE void stage(int offset, const void* from, int size_bytes) {
#pragma unroll 1
  for (int i = threadIdx.x * 16; i < size_bytes; i += kMultiplyThreads * 16)
    copy_16_async(dynamic_shared() + offset + i, static_cast<const std::byte*>(from) + i);
}

// Brings a warp's line of the parameters into the cache, where they would otherwise miss one after another.
template <class T>
BASALT_DEVICE void touch(const T& parameters, int warp) {
  opaque((&at<int>(&parameters))[min(warp * 16, static_cast<int>(sizeof(T) / sizeof(int)) - 1)]);
}

template <int kRows>
class Stream {
 public:
  BASALT_DEVICE Stream(const Launch& launch, int index)
      : launch_(launch),
        block_{index, launch.part_of_block[index], launch.parts[launch.part_of_block[index]], launch.rows,
               launch.table},
        ring_(block_.part.ring) {}

  BASALT_DEVICE void run() const {
    const int warp = uniform_warp_index();
    if (!routes() || blockIdx.x != 0) allow_next_kernel();
    set_up(warp);
    if (warp < kMultiplyWarps) return multiply_items(warp);
    if (warp < kMultiplyWarps + kFinishWarps) return finish_rounds();
    await_earlier_kernels();  // Spare warps hold their registers until all the grid's blocks have their places.
  }

 private:
  template <class Body>
  BASALT_DEVICE void with_job(Body body) const {
    if (is(Job::Kind::kProject)) return body(launch_.job.projections[block_.part_index]);
    if (is(Job::Kind::kMix)) return body(launch_.job.mixing);
    if (is(Job::Kind::kGateUp)) return body(launch_.job.gate_up);
    body(launch_.job.down);
  }

  BASALT_DEVICE bool is(Job::Kind kind) const { return launch_.job.kind == kind; }

  // Whether the items depend on routes that are not known until the earlier kernels have ended.
  BASALT_DEVICE bool routes() const { return is(Job::Kind::kGateUp) && launch_.table.num_routes > 0; }

  BASALT_DEVICE static NamedBarrier multipliers() { return {1, kMultiplyThreads}; }

  // Those that this block finishes.
  BASALT_DEVICE int num_own_tasks() const {
    int num_tasks = 0;
    with_job([&](const auto& job) { num_tasks = job.num_tasks(block_); });
    return (num_tasks + block_.spread() - 1 - block_.rank()) / ring_.spread;
  }

  // A warp sets up barriers one at a time, so each does a few.
  BASALT_DEVICE void set_up(int warp) const {
    touch(block_.part, warp);
    with_job([&](const auto& job) { touch(job, warp); });
    if (warp < kMultiplyWarps) {
      // Shared memory beats the cache for every codebook.
#pragma unroll 1
      for (int i = 0; i < ring_.num_grids; ++i)
        stage(ring_.grids[i].offset, ring_.grids[i].table, ring_.grids[i].size_bytes);
      if (elect_one()) {
#pragma unroll 1
        for (int slot = warp; slot < ring_.num_slots; slot += kMultiplyWarps)
          board().landed[slot].init_for_warp_copies(ring_.bulk);
        fence_bulk_copies();
      }
    } else if (warp == kMultiplyWarps) {
      if (lane_index() * 16 < sizeof(Board::zeros)) at<uint4>(board().zeros + lane_index() * 16) = {};
      if (elect_one()) {
        board().woken.init(1);
        ring_.square_bytes > 0 ? board().has_squares.init_for_bytes(ring_.square_bytes)
                               : board().has_squares.init(kMultiplyThreads);
        board().has_groups.init(kFinishThreads);
      }
    } else if (threadIdx.x == kMultiplyThreads + kWarpSize && block_.spread() > 1) {
      const int per_round = ring_.tasks_per_round.value();
      Barrier* barrier = board().summed;
#pragma unroll 1
      for (int left = num_own_tasks(); left > 0; left -= per_round, ++barrier)
        barrier->init_for_bytes(min(left, per_round) * ring_.partial_bytes_per_task);
    } else if (threadIdx.x == kMultiplyThreads + kWarpSize) {
      for (int i = 0; i < 2; ++i) board().summed[i].init(kMultiplyThreads);
      for (Barrier& barrier : board().finished) barrier.init(kFinishThreads);
    }
    // GateUp has let this kernel in only after it passed the groups on.
    if (const GroupTable& table = launch_.table; is(Job::Kind::kDown) && table.num_routes > 0) {
#pragma unroll 1
      for (int i = threadIdx.x * 16; i < table.size_bytes(); i += blockDim.x * 16)
        at<uint4>(dynamic_shared() + table.offset + i) = __ldcg(&at<uint4>(table.global + i));
    }
    __syncthreads();
    if (block_.spread() == 1) return;
    arrive_in_cluster();
    await_cluster();
  }

  // The finishing warps find the groups, and the first block's pass them on.
  BASALT_DEVICE int route(const GateUp& job) const {
    const GroupTable& table = launch_.table;
    job.router.fill(table);
    board().has_groups.arrive();
    board().has_groups.wait(0);
    if (blockIdx.x == 0) {
      if (finishing_thread() < kWarpSize) {
#pragma unroll 1
        for (int i = lane_index() * 16; i < table.size_bytes(); i += kWarpSize * 16)
          at<uint4>(table.global + i) = at<uint4>(dynamic_shared() + table.offset + i);
        __threadfence();
        __syncwarp();
        allow_next_kernel();
      }
      job.router.publish();
    }
    return job.num_tasks_with(block_, table.count());
  }

  // Awaits the earlier kernels, and prepares the block's slice of the input, or fetches it.
  BASALT_DEVICE void acquire_input(int warp) const {
    const PreparedInput& input = block_.part.input;
    const int stream = block_.part.stream;
    const int spread = block_.spread();
    const bool announces = opaque(has_norm(launch_.rows) && ring_.square_bytes == 0) != 0;
    if (is(Job::Kind::kMix)) {
      launch_.job.mixing.prepare(block_, warp);
    } else if (input.num_pieces == 0) {
      await_earlier_kernels();
      for (const Form& form : input.forms) stage(form.offset, form.global + stream * form.size_bytes, form.size_bytes);
    } else {
      const auto start = [](const Form& form) { return dynamic_shared() + form.offset; };
      const auto keep = [&](int token, int segment) {
        const auto place = ClusterPlace::here(input.squares(token, segment), board().has_squares);
        const ClusterPlace there = spread > 1 ? place.in_block(min(lane_index(), spread - 1)) : place;
        return [=, wanted = lane_index() < spread && has_norm(launch_.rows)](float squares) {
          there.put(squares, wanted, spread > 1);
        };
      };
      const Pieces pieces{stream, block_.rank() * input.slice_segments.value(), kMultiplyWarps - 1 - warp,
                          kMultiplyWarps};
      prepare(input, launch_.rows, pieces, start, keep);
    }
    commit_copies();
    await_copies<0>();
    if (announces) board().has_squares.arrive();
    multipliers().sync();
  }

  // Works out entry `index` of the page that starts at `first_turn`, of which `num_turns` are written.
  BASALT_DEVICE void write_entry(const Page& page, int first_turn, int index, int num_turns) const {
    if (index >= num_turns) return;
    const int turn = first_turn + index;
    Item item{};
    int task = 0;
    int num_tasks = 0;
    with_job([&](const auto& job) {
      const Divisor items_per_task = job.items_per_task(block_);
      const int number = page.number_of(turn);
      num_tasks = job.num_tasks(block_);
      task = min(number / items_per_task, num_tasks);
      if (task < num_tasks) item = job.item(block_, task, number % items_per_task);
    });
    page.write(index, turn, item, task, num_tasks, num_turns);
  }

  BASALT_DEVICE void route_page(const Page& page, int num_turns) const {
    page.route(launch_.table, launch_.job.gate_up.num_tasks_with(block_, launch_.table.count()), num_turns);
  }

  BASALT_DEVICE void turn_page(int warp, int first_turn) const {
    const Page page(ring_, warp);
    __syncwarp();
    write_entry(page, first_turn, lane_index(), kPageTurns);
    __syncwarp();
    if (routes()) route_page(page, kPageTurns);
  }

  BASALT_DEVICE void multiply_items(int warp) const {
    write_entry(Page(ring_, threadIdx.x % kMultiplyWarps), 0, threadIdx.x / kMultiplyWarps, ring_.first_turns);
    multipliers().sync();
    const Page page(ring_, warp);
    page.fill(false);
    acquire_input(warp);
    if (routes()) {
      board().has_groups.wait(0);
      route_page(page, ring_.first_turns);
      page.fill(true);
    }

    const Work* work = board().pages[warp];
    int round = 0;
    int first_turn = 0;
#pragma unroll 1
    while (true) {
      const int format_and_round = uniform(work->head.format_and_round);
#pragma unroll 1
      while (round < format_and_round >> 8) {
        board().summed[round & 1].arrive();
        if (++round >= 2) board().finished[round & 1].wait((round >> 1 & 1) ^ 1);
      }
      const int format = format_and_round & 0xFF;
      if (format < Work::kEndOfPage) {
        multiply_run(format_and_round, work);
      } else if (format == Work::kEndOfPage) {
        // Anew, or the compiler would work out most of it ahead of the first item.
        Stream(launch_, opaque(block_.index)).turn_page(opaque(warp), first_turn += kPageItems);
        work -= kPageItems;
      } else {
        return;
      }
    }
  }

  // Goes on for as long as the items are of one format and round.
  BASALT_DEVICE void multiply_run(int format_and_round, const Work*& work) const {
    uint4 head = at<uint4>(&work->head);
    dispatch(format_and_round & 0xFF, [&]<class Format> {
      const Owner owner = {fresh_lane_index(), opaque(lane_index() / 4)};
      Codebook grid{};
      if constexpr (StepOf<Format>::kGridEntries > 0)
        grid = Codebook::of<StepOf<Format>>(dynamic_shared(), ring_.grid_offset(Format::kType));
#pragma unroll 1
      do {
        multiply<Format, kRows>(*work, head, ring_, owner, grid);
        head = at<uint4>(&(++work)->head);
      } while (__all_sync(kAllLanes, head.x == format_and_round));
    });
  }

  BASALT_DEVICE void finish_rounds() const {
    int num_tasks = num_own_tasks();
    await_earlier_kernels();
    if (finishing_thread() == 0) board().woken.arrive();
    if (routes()) num_tasks = route(launch_.job.gate_up);
    with_job([&](const auto& job) {
      const int spread = block_.spread();
      const int per_round = ring_.tasks_per_round.value();
#pragma unroll 1
      for (int index = 0; index * per_round < num_tasks; ++index) {
        const int first = index * per_round;
        Barrier& summed = board().summed[spread > 1 ? index : index & 1];
        const int parity = spread > 1 ? 0 : index >> 1 & 1;
        job.finish(block_, {first * spread + block_.rank(), spread, min(per_round, num_tasks - first),
                            partials_offset(ring_, first), ring_.partial_bytes_per_task, summed, parity});
        summed.wait(parity);  // Threads without an output keep in step too.
        if (spread == 1) board().finished[index & 1].arrive();
      }
    });
    if (ring_.square_bytes > 0) board().has_squares.wait(0);  // A block must outlast what is sent to it.
  }

  const Launch& launch_;
  Block block_;
  const RingPlan& ring_;
};

template <int kRows>
__global__ void __maxnreg__(64) window_kernel(const __grid_constant__ Launch launch) {
  Stream<kRows>(launch, blockIdx.x).run();
}

}  // namespace

void launch(Queue& queue, const Launch& launch, int num_blocks, int shared_bytes, int max_columns) {
  queue.launch(max_columns <= 4 ? window_kernel<1> : window_kernel<2>,
               grid_of(queue, num_blocks, launch.parts[0].ring.spread.value(), shared_bytes), launch);
}

}  // namespace basalt::cuda::window
