#include "text/marked_text.h"

#include <algorithm>

namespace basalt {
namespace {

Origin origin_of_run(size_t run) { return run % 2 == 0 ? Origin::kMarkup : Origin::kMessage; }

}  // namespace

void MarkedText::append(std::string_view text, Origin origin) {
  if (text.empty()) return;
  if (origin != origin_of_run(changes_.size())) changes_.push_back(bytes_.size());
  bytes_ += text;
}

void MarkedText::append(const MarkedText& other, size_t begin, size_t end) {
  for (size_t run = other.run_at(begin); begin < end; ++run) {
    const size_t run_end = run < other.changes_.size() ? std::min(end, other.changes_[run]) : end;
    append(other.view().substr(begin, run_end - begin), origin_of_run(run));
    begin = run_end;
  }
}

Origin MarkedText::origin(size_t offset) const { return origin_of_run(run_at(offset)); }

bool MarkedText::is_markup(size_t begin, size_t end) const {
  const size_t run = run_at(begin);
  return origin_of_run(run) == Origin::kMarkup && (run == changes_.size() || end <= changes_[run]);
}

size_t MarkedText::run_at(size_t offset) const { return std::ranges::upper_bound(changes_, offset) - changes_.begin(); }

}  // namespace basalt
