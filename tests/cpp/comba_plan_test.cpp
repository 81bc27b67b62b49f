#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

#include "comba/chunk/segments.h"
#include "comba/chunk/state_carry.h"
#include "comba/plan.h"

namespace longwave::comba {
namespace {

Segments packed_segments(const std::vector<int>& bounds, int tokens, int segment_tokens) {
  const auto entries = static_cast<std::int64_t>(bounds.size());
  const Sequences sequences(TensorView::dense(nullptr, DType::kBFloat16, kCpu, {1, tokens}),
                            TensorView::dense(bounds.data(), DType::kInt32, kCpu, {entries}));
  return {sequences, segment_tokens, ceil_div(tokens, segment_tokens) - 1};
}

/// Of up to six sequences in 1,000 tokens.
std::vector<int> random_bounds(std::mt19937& random) {
  std::vector<int> bounds(2 + random() % 6);
  std::ranges::generate(bounds, [&] { return static_cast<int>(random() % 1001); });
  bounds[0] = 0;
  std::ranges::sort(bounds);
  return bounds;
}

/// Follows each sequence from its first segment, through the splits, to the one that ends it.
void expect_chains(const Segments& segments) {
  int visited = 0;
  for (int sequence = 0; sequence < segments.sequences.count; ++sequence) {
    const Span whole = segments.sequences[sequence];
    Segment segment = segments[segments.splits() + sequence];
    ASSERT_EQ(segment.from_split, -1);
    int token = whole.first;
    for (;; ++visited) {
      ASSERT_EQ(segment.sequence, sequence);
      ASSERT_EQ(segment.span.batch, whole.batch);
      ASSERT_EQ(segment.span.first, token);
      ASSERT_LE(segment.span.length, segments.segment_tokens + kChunk - 1);
      ASSERT_EQ((token - whole.first) % kChunk, 0);
      token += segment.span.length;
      if (segment.to_split < 0) {
        break;
      }
      const int split = segment.to_split;
      const Segment summarised = segments.before(split);
      ASSERT_EQ(summarised.span.first, segment.span.first);
      ASSERT_EQ(summarised.span.length, segment.span.length);
      ASSERT_EQ(summarised.from_split, segment.from_split);
      segment = segments[split];
      ASSERT_EQ(segment.from_split, split);
    }
    ASSERT_EQ(token, whole.first + whole.length);
  }
  for (int split = 0; split < segments.splits(); ++split) {
    visited -= segments[split].sequence >= 0 ? 1 : 0;
  }
  ASSERT_EQ(visited, 0) << "an active split is in no chain";
}

TEST(CombaSegments, ChainThroughDenseRows) {
  for (const int tokens : {1, 64, 128, 129, 1000}) {
    const Sequences rows(TensorView::dense(nullptr, DType::kBFloat16, kCpu, {3, tokens}),
                         std::nullopt);
    expect_chains({rows, 128, ceil_div(tokens, 128) - 1});
  }
}

TEST(CombaSegments, ChainThroughPackedSequences) {
  std::mt19937 random(3);  // NOLINT(*-seed, cert-*)
  for (int trial = 0; trial < 2000; ++trial) {
    SCOPED_TRACE(trial);
    const std::vector<int> bounds = random_bounds(random);
    expect_chains(packed_segments(bounds, 1000, kChunk * (1 + trial % 12)));
  }
}

TEST(CombaPlan, OverlapsOnlyTwoSegmentsThatFitTheGpuTogether) {
  int overlapped = 0;
  for (int heads = 1; heads < 140; ++heads) {
    for (const int chunks : {1, 2, 5, 16, 128, 1000}) {
      const Plan plan = make_plan({heads, chunks, 128, 128, 132, true, true});
      if (plan.overlapped) {
        ++overlapped;
        ASSERT_EQ(ceil_div(chunks, plan.segment_chunks), 2);
        ASSERT_LE(2 * heads * (plan.wide ? 1 : 2), 132);
      }
      ASSERT_FALSE(make_plan({heads, chunks, 128, 128, 132, false, true}).overlapped);
    }
  }
  EXPECT_GT(overlapped, 0);
}

TEST(CombaSegments, HaveTheirResultsComputedOnceWithAnEarlyFirst) {
  std::mt19937 random(4);  // NOLINT(*-seed, cert-*)
  for (int trial = 0; trial < 2000; ++trial) {
    const std::vector<int> bounds = random_bounds(random);
    const Segments segments = packed_segments(bounds, 1000, kChunk * (1 + trial % 12));
    std::vector<int> results(bounds.back());
    const auto run = [&](Part part, const Segment& segment) {
      for (int i = 0; includes(part, segment) && i < segment.span.length; ++i) {
        ++results.at(segment.span.first + i);
      }
    };
    for (int split = 0; split < segments.splits(); ++split) {
      const Segment ahead = segments.before(split);
      ASSERT_NE(includes(Part::kFirstResults, ahead), includes(Part::kLaterSummaries, ahead));
      run(Part::kFirstResults, ahead);
    }
    for (int index = 0; index < segments.count(); ++index) {
      run(Part::kOtherResults, segments[index]);
    }
    ASSERT_EQ(std::ranges::count(results, 1), bounds.back());
  }
}

/// Of Gated DeltaNet in bf16, on an H100.
Problem hopper_problem(int heads, int chunks, bool is_backward) {
  return {.heads = heads,
          .chunks = chunks,
          .key_dim = 128,
          .value_dim = 128,
          .multiprocessors = 132,
          .may_overlap = !is_backward,
          .is_backward = is_backward,
          .may_prepare = true,
          .key_elements = 128,
          .may_pair = true};
}

TEST(CombaPlan, AnEarlyFirstSegmentHasWideSummariesBesideIt) {
  for (int heads = 1; heads < 70; ++heads) {
    for (const int chunks : {1, 5, 32, 128, 1000}) {
      if (const Plan plan = make_plan(hopper_problem(heads, chunks, false)); plan.early_first) {
        ASSERT_TRUE(plan.wide_summaries && !plan.wide && plan.prepare_blocks == 0);
        ASSERT_GE(ceil_div(chunks, plan.segment_chunks), 3);
      }
    }
  }
  // The sizes of the GPU's tests.
  EXPECT_TRUE(make_plan(hopper_problem(16, 103, false)).early_first);
  EXPECT_TRUE(make_plan(hopper_problem(8, 103, true), false).wide_summaries);
}

TEST(CombaPlan, ShortPromptsAreNotWorthAScan) {
  for (const int heads : {8, 16, 32}) {
    EXPECT_GT(make_plan(hopper_problem(heads, 32, false)).prepare_blocks, 0);
  }
}

TEST(CombaPlan, ThePortablePreparePassTakesFewWholeWaves) {
  EXPECT_EQ(prepare_slices(64, 64, 264), 4);
  EXPECT_EQ(prepare_slices(96, 96, 264), 8);
  EXPECT_EQ(prepare_slices(5000, 3, 264), 1);
}

TEST(CombaSegments, StayInsideTheTensorWhateverTheBounds) {
  std::mt19937 random(5);  // NOLINT(*-seed, cert-*)
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<int> bounds(5);
    std::ranges::generate(bounds, [&] { return static_cast<int>(random() % 800) - 200; });
    const Segments segments = packed_segments(bounds, 400, kChunk);
    for (int index = 0; index < segments.count(); ++index) {
      for (const Segment& segment : {segments[index], segments.before(index % segments.splits())}) {
        ASSERT_GE(segment.span.first, 0);
        ASSERT_GE(segment.span.length, 0);
        ASSERT_LE(segment.span.first + segment.span.length, 400);
        ASSERT_LT(segment.from_split, segments.splits());
        ASSERT_LT(segment.to_split, segments.splits());
      }
    }
  }
}

TEST(CombaSegments, NumberTheirChunksApart) {
  std::mt19937 random(9);  // NOLINT(*-seed, cert-*)
  for (int trial = 0; trial < 2000; ++trial) {
    const std::vector<int> bounds = random_bounds(random);
    const Segments segments = packed_segments(bounds, 1000, kChunk * (1 + trial % 16));
    std::vector<int> uses(segments.most_chunks());
    for (int index = 0; index < segments.count(); ++index) {
      const Segment segment = segments[index];
      for (int chunk = 0; chunk * kChunk < segment.span.length; ++chunk) {
        ASSERT_EQ(++uses.at(segments.first_chunk(segment) + chunk), 1);
      }
    }
  }
}

TEST(CombaPlan, ManyHeadsAreNotSplitAndFewAre) {
  const Plan many = make_plan({128, 128, 128, 128, 132});
  EXPECT_TRUE(many.wide);
  EXPECT_EQ(many.segment_chunks, 128);
  EXPECT_LE(make_plan({8, 512, 128, 128, 132}).segment_chunks, 512 / 4);
}

TEST(CombaPlan, ALongSequenceIsSplitAloneButNotAmongManyOthers) {
  const Problem problem{8, 512, 128, 128, 132};
  const Plan plan = make_plan(problem);
  EXPECT_TRUE(TimeModel(problem).splits_pay(plan, {1, 512, 512}));
  EXPECT_FALSE(TimeModel(problem).splits_pay(plan, {2000, 480, 60}));
  EXPECT_EQ(make_plan({8, 512, 128, 128, 132, false}).segment_chunks, 512);
}

TEST(CombaPlan, TheBackwardPassHasOneSegmentOrAtLeastThree) {
  int split = 0;
  for (int heads = 1; heads < 40; ++heads) {
    for (const int chunks : {1, 2, 5, 16, 128, 1000}) {
      const Plan plan =
          make_plan({heads, chunks, 128, 128, 132, true, false, true, true, 128}, false);
      const std::int64_t segments = ceil_div(chunks, plan.segment_chunks);
      ASSERT_NE(segments, 2);
      ASSERT_TRUE(segments == 1 || heads < 32);
      split += segments > 1 ? 1 : 0;
    }
  }
  EXPECT_GT(split, 0);
}

TEST(CombaPlan, APreparePassRunsBesideOnlyOneSegmentThatFitsTheGpuWithIt) {
  int beside = 0;
  for (int heads = 1; heads < 140; ++heads) {
    for (const int chunks : {1, 16, 128, 100'000}) {
      for (const bool is_backward : {false, true}) {
        const Problem problem{heads, chunks, 128, 128, 132, true, false, is_backward, true, 128};
        const Plan plan = is_backward ? make_plan(problem, false) : make_plan(problem);
        if (plan.prepare_blocks > 0) {
          ASSERT_LT(chunks, 100'000);
          ASSERT_FALSE(plan.wide);
          ++beside;
          ASSERT_EQ(plan.segment_chunks, chunks);
          ASSERT_GE(plan.prepare_lead, 2 * plan.prepare_blocks);
          ASSERT_LE((is_backward ? 2 : 1) * heads * (plan.prepare_blocks + 2), 132);
        }
      }
    }
  }
  EXPECT_GT(beside, 0);
}

TEST(CombaPlan, APairHasTwoBlocksOfOneHead) {
  Problem problem{.heads = 8, .chunks = 64, .key_dim = 64, .value_dim = 64, .multiprocessors = 132};
  EXPECT_FALSE(is_paired(problem, 128, false));
  problem.may_pair = true;
  EXPECT_TRUE(is_paired(problem, 72, false));
  EXPECT_TRUE(is_paired(problem, 128, false));
  EXPECT_FALSE(is_paired(problem, 128, true));
  EXPECT_FALSE(is_paired(problem, 192, false));
  problem.is_backward = true;  // one block would have the transition matrix, and one the values
  EXPECT_FALSE(is_paired(problem, 128, false));
}

TEST(CombaPlan, TheBackwardPassTakesLargeCallsInEqualSlabs) {
  EXPECT_EQ(backward_key_heads({128, 128, 128, 128, 132}, 16), 8);
  EXPECT_EQ(backward_key_heads({32, 4096, 128, 128, 132}, 16), 16);  // half would leave SMs idle
  EXPECT_EQ(backward_key_heads({1024, 2, 128, 128, 132}, 16), 16);
  for (int key_heads = 1; key_heads < 50; ++key_heads) {
    const int heads = 14 * key_heads;
    ASSERT_EQ(key_heads % backward_key_heads({heads, 500, 128, 128, 132}, key_heads), 0);
  }
}

TEST(CombaStateCarry, EachStateHasItsOwnPlaceOrFollowsItsPredecessor) {
  constexpr int kKeyHeads = 3;
  for (int heads = 1; heads <= StateCarry::kMostHeadsPerKey; ++heads) {
    for (int log = 0; log <= StateCarry::kMostLogChunks; ++log) {
      const StateCarry carry{heads, log};
      int next_place = 0;
      for (int item = 0; item < kKeyHeads * carry.chunks(); ++item) {
        const int chunk = item % carry.chunks();
        unsigned seen = 0;
        for (int turn = 0; turn < heads; ++turn) {
          const int head = carry.head_at(chunk, turn);
          const bool follows =
              chunk > 0 && turn == 0 && head == carry.head_at(chunk - 1, heads - 1);
          ASSERT_EQ(carry.place(chunk, item / carry.chunks() * heads + head),
                    follows ? -1 : next_place++);
          seen |= 1U << head;
        }
        ASSERT_EQ(seen, (1U << heads) - 1);
      }
      EXPECT_EQ(next_place, kKeyHeads * carry.stored());
    }
  }
}

TEST(CombaStateCarry, GroupsAreAsLongAsKeepsTheGpuFull) {
  const auto chunks = [](int heads, int length, int value_dim, int heads_per_key) {
    return choose_state_carry({heads, length, 128, value_dim, 132}, heads_per_key, 0).chunks();
  };
  EXPECT_EQ(chunks(32, 128, 128, 1), 4);
  EXPECT_EQ(chunks(32, 128, 128, 2), 4);
  EXPECT_EQ(chunks(4, 64, 128, 1), 2);
  EXPECT_EQ(chunks(4, 32, 128, 1), 1);
  EXPECT_EQ(chunks(32, 128, 136, 1), 1);  // a state of two slices does not fit
  EXPECT_EQ(chunks(128, 128, 128, 8), 1);
}

TEST(CombaStateCarry, ManyShortPackedSequencesReserveNoMoreStatesThanWithout) {
  const Problem problem{32, 256, 128, 128, 132};
  EXPECT_EQ(choose_state_carry(problem, 4, 8).chunks(), 4);
  EXPECT_EQ(choose_state_carry(problem, 4, 256).chunks(), 1);
  EXPECT_EQ(choose_state_carry(problem, 1, 256).chunks(), 4);
}

TEST(CombaPlan, SegmentsDoNotGrowWithTheLength) {
  for (std::int64_t chunks = 1; chunks < 10'000'000; chunks *= 7) {
    for (const int heads : {1, 5, 40}) {
      const Plan plan = make_plan({heads, chunks, 256, 512, 132});
      EXPECT_LE(heads * ceil_div(chunks, plan.segment_chunks), 132);
    }
  }
}

}  // namespace
}  // namespace longwave::comba
