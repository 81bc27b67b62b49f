#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "based/plan.h"

namespace longwave::based {
namespace {

/// Every group has one number, and every group but a sequence's last has a distinct partial state.
void expect_numbered_once(const ScanGroups& groups) {
  std::set<std::pair<int, int>> found;
  std::vector<int> partial_states(groups.partial_states());
  for (int number = 0; number < groups.numbers(); ++number) {
    const Group group = groups[number];
    const Span span = groups.sequences[group.sequence];
    if (group.index < groups.count(span.length)) {
      ASSERT_TRUE(found.emplace(group.sequence, group.index).second);
      ASSERT_EQ(groups.first_number(group.sequence) + group.index * groups.number_step(), number);
    }
    if (group.index < groups.count(span.length) - 1) {
      ASSERT_EQ(++partial_states.at(groups.first_partial_state(span) + group.index), 1);
    }
  }
  std::size_t wanted = 0;
  for (int sequence = 0; sequence < groups.sequences.count; ++sequence) {
    wanted += groups.count(groups.sequences[sequence].length);
  }
  ASSERT_EQ(found.size(), wanted);
}

TEST(BasedGroups, OfDenseRowsAreNumberedOnce) {
  for (const int tokens : {1, 128, 129, 1000}) {
    const auto v = TensorView::dense(nullptr, DType::kBFloat16, kCpu, {3, tokens});
    expect_numbered_once({{Sequences(v, std::nullopt), 128}});
  }
}

TEST(BasedGroups, OfVarlenSequencesAreNumberedOnce) {
  std::mt19937 random(11);  // NOLINT(*-seed, cert-*)
  const auto v = TensorView::dense(nullptr, DType::kBFloat16, kCpu, {1, 40});
  for (int trial = 0; trial < 2000; ++trial) {
    SCOPED_TRACE(trial);
    std::vector<int> bounds(2 + random() % 6);
    std::ranges::generate(bounds, [&] { return static_cast<int>(random() % 41); });
    bounds[0] = 0;
    std::ranges::sort(bounds);
    const auto cu_seqlens =
        TensorView::dense(bounds.data(), DType::kInt32, kCpu, {std::ssize(bounds)});
    expect_numbered_once({{Sequences(v, cu_seqlens), 1 + trial % 12}});
  }
}

TEST(BasedGroups, FillTheGpuOnceAndNoMore) {
  EXPECT_EQ(choose_group_tokens(12, 4096, {1, 1}, 132, 341), 3 * kChunk);
  EXPECT_EQ(choose_group_tokens(256, 4096, {1, 1}, 132, 341), 4096);
}

TEST(BasedGroups, KeepTheirPartialStatesWithinTheLimitAtAnyLength) {
  for (std::int64_t length = 1; length < 1'000'000'000; length *= 9) {
    for (const int head_slices : {1, 12, 100, 1000}) {
      const int tokens = choose_group_tokens(head_slices, length, {2, 3}, 132, 682);
      EXPECT_LE((ceil_div(length, tokens) - 1) * head_slices * 2, 682);
    }
  }
}

}  // namespace
}  // namespace longwave::based
