#include "engine/profile.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/timing.h"

namespace basalt {
namespace {

// The operations of one kind from all layers.
struct Kind {
  StageProfile profile;
  size_t first_index = 0;
  std::vector<Operation> operations = {};
};

template <class T>
std::vector<T> read(Backend& backend, const T* memory, size_t count) {
  std::vector<T> values(count);
  backend.read(memory, std::as_writable_bytes(std::span(values)));
  return values;
}

// A Route is part of the expert layer that follows it, since back ends may fuse the two.
struct KindName {
  std::string operator()(const Embed& /*op*/) const { return "embed"; }
  std::string operator()(const Route& /*op*/) const { return "experts"; }
  std::string operator()(const FeedForward& op) const { return op.experts ? "experts" : "feed forward"; }
  std::string operator()(const MixStreams& /*op*/) const { return "mix streams"; }
  std::string operator()(const AddNgrams& /*op*/) const { return "add n-grams"; }
  std::string operator()(const DeltaRule& /*op*/) const { return "delta rule"; }
  std::string operator()(const DraftInput& /*op*/) const { return "join"; }
  std::string operator()(const Sample& /*op*/) const { return "sample"; }

  // Layers of different block sizes cannot read each other's selection.
  std::string operator()(const SelectBlocks& op) const { return str("select blocks of {}", op.selection.block_size); }
  std::string operator()(const Attend& op) const {
    return op.selection.blocks == nullptr ? "attend" : str("attend to blocks of {}", op.selection.block_size);
  }

  std::string operator()(const Project& op) const {
    std::string name = str("project {}", op.targets.front().matrix->source.columns);
    for (const Project::Target& target : op.targets) {
      name += str("{}{}", &target == &op.targets.front() ? 'x' : '+', target.matrix->source.rows);
    }
    return name;
  }
};

std::vector<Kind> sort_by_kind(std::span<const Operation> operations) {
  std::vector<Kind> kinds;
  for (size_t i = 0; i < operations.size(); ++i) {
    const std::string name = std::visit(KindName(), operations[i]);
    auto kind = std::ranges::find_if(kinds, [&](const Kind& other) { return other.profile.name == name; });
    if (kind == kinds.end()) kind = kinds.insert(kind, {{name}, i});
    kind->operations.push_back(operations[i]);
    if (!std::holds_alternative<Route>(operations[i])) ++kind->profile.count;
  }
  return kinds;
}

// Adds up the least that operations must move and compute, after they have run.
class Tally {
 public:
  Tally(Backend& backend, const Step& step, StageProfile& total)
      : backend_(backend),
        num_tokens_(step.num_tokens),
        first_position_(read(backend, step.position, 1).front()),
        total_(total) {}

  void operator()(const Embed& op) {
    const TensorView& table = op.table->source;
    total_.size_bytes += num_tokens_ * row_bytes(table.type, table.columns);
    add_activations(op.num_streams * table.columns);
  }

  void operator()(const Project& op) {
    add_activations(op.targets.front().matrix->source.columns);
    for (const auto& [matrix, output] : op.targets) {
      add_product(*matrix, 1, 1);
      add_output(output, matrix->source.rows);
    }
  }

  void operator()(const Route& op) { add_activations(op.num_experts); }

  void operator()(const FeedForward& op) {
    if (op.experts) {
      const std::vector<int32_t> chosen = read(backend_, op.routes.experts, num_tokens_ * op.routes.per_token);
      add_mlp(op.experts, std::set(chosen.begin(), chosen.end()).size(), op.routes.per_token);
    }
    if (op.shared) add_mlp(op.shared, 1, 1);
    const size_t width = (op.experts ? op.experts : op.shared).gate->source.columns;
    add_activations(width);
    add_output(op.output, width);
  }

  void operator()(const MixStreams& op) {
    for (const Matrix* matrix : {op.down, op.up, op.inject}) {
      if (matrix != nullptr) add_product(*matrix, 1, 1);
    }
    add_activations(op.up->source.rows / op.num_streams * (op.num_streams + 1));
  }

  void operator()(const AddNgrams& op) {
    add_activations((3 * op.num_streams + 1) * op.width);
    total_.size_bytes += static_cast<size_t>(op.num_taps) * op.num_streams * op.width * sizeof(float);
  }

  void operator()(const DeltaRule& op) {
    add_activations(op.num_channels() + 2 * op.num_value_heads * op.head_width);
    total_.size_bytes += 2 * op.matrices_size() * sizeof(float);
    add_multiplications(3 * num_tokens_ * op.matrices_size());
  }

  void operator()(const SelectBlocks& op) {
    add_activations((op.num_heads + 1) * op.head_width);
    add_cache(SelectBlocks::kCacheType, end_position() / op.selection.block_size * op.head_width);
    add_multiplications(num_seen(end_position()) / op.selection.block_size * op.num_heads * op.head_width);
  }

  void operator()(const Attend& op) {
    const Selection& selection = op.selection;
    const size_t seen =
        num_seen(selection.blocks == nullptr ? end_position() : selection.budget * selection.block_size);
    add_activations(((op.gated ? 3 : 2) * op.num_heads + 2 * op.num_kv_heads) * op.head_width);
    add_cache(op.cache_type, std::min(seen, end_position()) * 2 * op.num_kv_heads * op.head_width);
    add_multiplications(seen * 2 * op.num_heads * op.head_width);
  }

  void operator()(const DraftInput& op) {
    add_activations((2 * op.num_streams + 1) * op.width());
    add_product(*op.projection, 1, op.num_streams);
  }

  void operator()(const Sample& op) { add_activations(op.vocabulary_size); }

 private:
  size_t end_position() const { return first_position_ + num_tokens_; }

  // The positions that the step's tokens see together, if each sees at most so many.
  size_t num_seen(size_t most) const {
    size_t count = 0;
    for (size_t position = first_position_; position < end_position(); ++position)
      count += std::min(position + 1, most);
    return count;
  }

  void add_activations(size_t width) { total_.size_bytes += num_tokens_ * width * sizeof(float); }
  void add_cache(Type type, size_t count) { total_.size_bytes += backend_.cache_bytes(type, count); }
  void add_multiplications(size_t count) { total_.num_flops += 2 * static_cast<double>(count); }

  void add_output(const Output& output, size_t width) {
    add_activations(width * output.num_streams * (output.mode == Output::Mode::kAdd ? 2 : 1));
  }

  // `num_read` matrices of a stack serve the step, and `per_token` of them each token.
  void add_product(const Matrix& matrix, size_t num_read, size_t per_token) {
    const TensorView& stack = matrix.source;
    total_.size_bytes += stack.size_bytes() / stack.count * num_read;
    add_multiplications(num_tokens_ * per_token * stack.columns * stack.rows);
  }

  void add_mlp(const Mlp& mlp, size_t num_read, size_t per_token) {
    for (const Matrix* matrix : {mlp.gate, mlp.up, mlp.down}) add_product(*matrix, num_read, per_token);
  }

  Backend& backend_;
  size_t num_tokens_;
  size_t first_position_;
  StageProfile& total_;
};

}  // namespace

std::vector<StageProfile> profile(Backend& backend, const Step& step, std::span<const Operation> operations) {
  const auto wait = [&] { backend.wait(); };
  std::vector<StageProfile> profiles;
  for (Kind& kind : sort_by_kind(operations)) {
    // The layers share their activations, so all stages of the kind get the true inputs of the first: its routing too.
    if (const auto earlier = operations.first(kind.first_index); !earlier.empty()) {
      const auto lead_in = backend.compile(step, {earlier.begin(), earlier.end()});
      lead_in->run();
      wait();
    }
    const auto program = backend.compile(step, kind.operations);
    kind.profile.seconds = time_calls([&] { program->run(); }, wait);
    Tally tally(backend, step, kind.profile);
    for (const Operation& operation : kind.operations) std::visit(tally, operation);
    profiles.push_back(kind.profile);
  }
  return profiles;
}

}  // namespace basalt
