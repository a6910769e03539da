#pragma once

namespace basalt {

// How often something has lately come true.
class Rate {
 public:
  // `prior` counts as two trials.
  double chance(double prior) const { return (hits_ + 2 * prior) / (trials_ + 2); }

  void record(bool is_hit) {
    fade(0.98);
    hits_ += is_hit ? 1 : 0;
    trials_ += 1;
  }

  void fade(double factor) {
    hits_ *= factor;
    trials_ *= factor;
  }

 private:
  double hits_ = 0;
  double trials_ = 0;
};

}  // namespace basalt
