// What decides on drafts, without a model.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/portable.h"
#include "engine/draft_policy.h"
#include "engine/lookup.h"
#include "engine/shortlist.h"
#include "engine/support.h"

namespace basalt::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

TEST(Lookup, DraftsWhatFollowedTheLongestMatch) {
  EXPECT_THAT(Lookup(Tokens{1, 2, 3, 4, 5, 9, 2, 3, 8, 1, 2, 3}).draft(3).tokens, ElementsAre(4, 5, 9));
  EXPECT_THAT(Lookup(Tokens{2, 3, 4, 9, 2, 3, 5, 8, 2, 3}).draft(1).tokens, ElementsAre(5));
  EXPECT_THAT(Lookup(Tokens{1, 2, 1, 2}).draft(5).tokens, ElementsAre(1, 2, 1, 2, 1));
  EXPECT_THAT(Lookup(Tokens{1, 2, 3, 1}).draft(3).tokens, IsEmpty());
  EXPECT_THAT(Lookup(Tokens{1}).draft(3).tokens, IsEmpty());
}

TEST(Lookup, FindsItsPlaceAgainAfterAnEdit) {
  Tokens file(100);
  std::iota(file.begin(), file.end(), 0);
  Lookup lookup(file);
  for (int token = 0; token < 50; ++token) lookup.push(token);
  EXPECT_THAT(lookup.draft(2).tokens, ElementsAre(50, 51));
  EXPECT_GT(lookup.draft(1).chances[0], 0.95);
  lookup.push(1000);
  EXPECT_THAT(lookup.draft(2).tokens, IsEmpty());
  for (const int token : {60, 61}) lookup.push(token);
  EXPECT_THAT(lookup.draft(2).tokens, ElementsAre(62, 63));
}

TEST(Lookup, LearnsThatItsMatchesMislead) {
  Lookup lookup(Tokens{0});
  for (int i = 0; i < 50; ++i) {
    for (const int token : {100 + i, 1, 2, 3, 4}) lookup.push(token);
  }
  EXPECT_LT(lookup.draft(1).chances[0], 0.05);
}

// A machine whose steps cost 1 + slope * drafts, give or take a tenth, and slow down as the context grows.
class Simulation {
 public:
  // Tokens a plain step's time.
  double speed(DraftPlan::Source source, double chance, double slope, int num_steps = 2000) {
    const std::vector<double> chances(source == DraftPlan::kHost ? Drafting::kMaxDrafts : 0, chance);
    double tokens = 0;
    double time = 0;
    for (int i = 0; i < num_steps; ++i) {
      const DraftPlan plan = policy_.choose(chances, source == DraftPlan::kLayer ? Drafting::kMaxDrafts : 0);
      int num_accepted = 0;
      while (num_accepted < plan.count && uniform() < chance) ++num_accepted;
      const double cost = 1 + slope * plan.count;
      policy_.record(plan, num_accepted, cost * (0.9 + 0.2 * uniform()) * (1 + i * 1e-3));
      tokens += 1 + num_accepted;
      time += cost;
    }
    return tokens / time;
  }

 private:
  double uniform() { return static_cast<double>(mix_bits(++num_draws_) >> 11) * 0x1p-53; }

  DraftPolicy policy_;
  uint64_t num_draws_ = 0;
};

double best_speed(double chance, double slope) {
  double best = 1;
  for (int count = 1; count <= Drafting::kMaxDrafts; ++count) {
    best = std::max(best, (1 - std::pow(chance, count + 1)) / (1 - chance) / (1 + slope * count));
  }
  return best;
}

TEST(DraftPolicy, ComesCloseToTheBestDepth) {
  for (const double slope : {0.05, 0.2, 0.6}) {
    for (const double chance : {0.5, 0.75, 0.95}) {
      EXPECT_GT(Simulation().speed(DraftPlan::kLayer, chance, slope), 0.92 * best_speed(chance, slope))
          << chance << " " << slope;
    }
    EXPECT_GT(Simulation().speed(DraftPlan::kHost, 0.9, slope), 0.92 * best_speed(0.9, slope)) << slope;
  }
}

TEST(DraftPolicy, GivesUpDraftsThatFailAndReturnsToThem) {
  for (const double slope : {0.05, 0.3, 1.0}) {
    Simulation simulation;
    EXPECT_GT(simulation.speed(DraftPlan::kLayer, 0, slope), 0.97) << slope;
    EXPECT_GT(simulation.speed(DraftPlan::kLayer, 0.9, slope), 0.8 * best_speed(0.9, slope)) << slope;
  }
}

TEST(DraftPolicy, TakesTheBetterSource) {
  const DraftPolicy policy;
  EXPECT_EQ(policy.choose(std::vector(7, 0.99), 3), (DraftPlan{DraftPlan::kHost, 7}));
  EXPECT_EQ(policy.choose(std::vector(8, 0.2), 1), (DraftPlan{DraftPlan::kLayer, 1}));
  EXPECT_EQ(policy.choose(std::vector(8, 0.05), 0).count, 0);
}

Tokens text_in_pages(int first, int count) {
  Tokens tokens(2000);
  for (int i = 0; i < std::ssize(tokens); ++i) tokens[i] = (first + i % count) * Shortlist::kPageSize;
  return tokens;
}

bool covers(const Shortlist& shortlist, const Tokens& text) {
  return std::ranges::all_of(text, [&](int32_t token) {
    return std::ranges::any_of(shortlist.ranges(), [&](TokenRange range) {
      return token >= range.first && token < range.first + range.count;
    });
  });
}

TEST(Shortlist, FollowsTheTextAsFarAsThatPays) {
  constexpr int kVocabularySize = 248320;
  Shortlist shortlist(kVocabularySize, 0.1);
  EXPECT_THAT(shortlist.ranges(), ElementsAre(TokenRange{0, 65536}));
  shortlist.observe(text_in_pages(0, 5));
  EXPECT_FALSE(shortlist.revise(0.7));

  const Tokens foreign = text_in_pages(18, 13);
  shortlist.observe(foreign);
  EXPECT_FALSE(shortlist.revise(0));
  shortlist.observe(foreign);
  EXPECT_TRUE(shortlist.revise(0.7));
  EXPECT_TRUE(covers(shortlist, foreign));
  EXPECT_EQ(shortlist.ranges().back().first + shortlist.ranges().back().count, kVocabularySize);

  shortlist.observe(text_in_pages(0, 5));
  EXPECT_TRUE(shortlist.revise(0.7));
  EXPECT_TRUE(covers(shortlist, text_in_pages(0, 5)));
  EXPECT_FALSE(covers(shortlist, foreign));

  EXPECT_THAT(Shortlist(300, 0.5).ranges(), ElementsAre(TokenRange{0, 300}));
}

}  // namespace
}  // namespace basalt::test
