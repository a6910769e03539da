#pragma once

// The parity suites: one list of cases that holds any back end to the contracts of src/ops. To run them on a back end,
// link basalt_parity and instantiate `Parity` with a Device, as devices.cpp does. Tests are named Parity.WHAT/DEVICE.

#include <gtest/gtest.h>

#include "base/fail.h"
#include "ops/rig.h"

namespace basalt::parity {

struct Device {
  std::string name;
  // Called for each test. Null skips it.
  std::function<std::unique_ptr<Backend>()> make;
  // Whether a prompt's delta rule runs on fp16 tensor cores, as its contract allows.
  bool rounds_prompts = false;

  friend std::ostream& operator<<(std::ostream& out, const Device& device) { return out << device.name; }
};

struct Case {
  std::string name;
  int num_tokens = 0;
  // Without state, tokens can repeat with this period, and the reference computes only that many.
  int num_distinct = num_tokens;
  // Tokens read as a prompt before the windows are compared.
  int depth = 0;
  // Whether decoding must have the bits of ops/arithmetic.h.
  bool exact = false;
  // Tokens before those above, which only fill the caches. Inputs then repeat with the period `num_distinct`.
  int num_skipped = 0;
};

class Parity : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override;
  void TearDown() override;

  // Holds the back end to the reference in both phases and across them, windows of many sizes to their tokens decoded
  // one at a time, with and without rejected drafts, and a prompt to its own bits on a second run.
  void check(const Case& test_case, const Rig::Problem& problem);

  // Notes what `body` returns or throws, if anything, as one line of the test's failure. Returns whether it passed.
  bool attempt(const std::string& name, const std::function<std::string()>& body);

  Backend& backend() { return *backend_; }
  Backend& reference() { return *reference_; }

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Backend> reference_;
  std::string failures_;
  int num_failures_ = 0;
};

}  // namespace basalt::parity
