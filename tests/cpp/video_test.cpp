#include "longwave/video.h"

#include "support.h"

namespace longwave {
namespace {

constexpr int kDim = 8;

/// A row of D elements for each value, filled with it.
Floats rows_of(const Floats& values) {
  Floats rows;
  for (const float value : values) {
    rows.insert(rows.end(), kDim, value);
  }
  return rows;
}

// Frames of one token, and a scale that makes each logit the key's value. So the new token has the
// weight 1, slot 2 has 2 and slot 0 has 5. Slot 1 and the table's last entry are not in use.
class VideoTest : public testing::Test {
 protected:
  Floats q = rows_of({1}), k_new = rows_of({0}), v_new = rows_of({8});
  Floats k_cache = rows_of({std::log(5.F), NAN, std::log(2.F)}), v_cache = rows_of({4, NAN, 2});
  Ints table{2, 0, 99}, counts{2};
  Floats o = poisoned(kDim), lse = poisoned(1);
  VideoAttentionArgs args{.q = view_of(q, {1, 1, 1, kDim}),
                          .k_new = view_of(k_new, {1, 1, 1, kDim}),
                          .v_new = view_of(v_new, {1, 1, 1, kDim}),
                          .k_cache = view_of(k_cache, {1, 3, 1, 1, kDim}),
                          .v_cache = view_of(v_cache, {1, 3, 1, 1, kDim}),
                          .frame_table = view_of(table, {1, 3}),
                          .cache_frames = view_of(counts, {1}),
                          .frame_tokens = 1,
                          .o = view_of(o, {1, 1, 1, kDim}),
                          .scale = 1.F / kDim,
                          .lse = view_of(lse, {1, 1, 1})};

  void expect_result(float weighted_values, float weights) {
    run(args);
    EXPECT_THAT(o, is_near(rows_of({weighted_values / weights})));
    EXPECT_THAT(lse, is_near({std::log(weights)}));
  }
};

TEST_F(VideoTest, AttendsToTheCountedFramesAndTheChunk) { expect_result(8 + 2 * 2 + 5 * 4, 8); }

TEST_F(VideoTest, ReadsAPoolThatRequestsShare) {
  args.k_cache = view_of(k_cache, {3, 1, 1, kDim});
  args.v_cache = view_of(v_cache, {3, 1, 1, kDim});
  expect_result(8 + 2 * 2 + 5 * 4, 8);
}

TEST_F(VideoTest, ABiasWeightsOrHidesAFrame) {
  Floats bias{std::log(3.F), -INFINITY, NAN};
  args.frame_bias = view_of(bias, {1, 3});
  expect_result(8 + 6 * 2, 7);
}

TEST_F(VideoTest, NeedsNeitherSlotsNorTableEntries) {
  counts[0] = 0;
  args.k_cache.shape[1] = args.v_cache.shape[1] = args.frame_table.shape[1] = 0;
  args.k_cache.data = args.v_cache.data = args.frame_table.data = nullptr;
  expect_result(8, 1);
}

TEST_F(VideoTest, BadCountsAndSlotsAreRefused) {
  const auto refusal_of_count = [&](int count) {
    counts[0] = count;
    return refusal_of([&] { run(args); });
  };
  EXPECT_EQ(refusal_of_count(-1), "cache_frames[0]: expected a count in [0, 3], got -1");
  EXPECT_EQ(refusal_of_count(4), "cache_frames[0]: expected a count in [0, 3], got 4");
  EXPECT_EQ(refusal_of_count(3), "frame_table[0, 2]: expected a slot in [0, 3), got 99");
  EXPECT_THAT(o, testing::Each(testing::IsNan()));
}

TEST_F(VideoTest, RefusalsNameTheArgument) {
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.q.shape[3] = 12; }),
            "q: expected D to be a multiple of 8, got 12");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.q.device = 0; }),
            "q: expected dtype bfloat16 or float16 on a GPU, got float32");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.frame_tokens = 0; }),
            "frame_tokens: expected the tokens in a slot of k_cache, 1, got 0");
  EXPECT_EQ(
      refusal_after(args,
                    [](auto& a) { a.frame_tokens = a.k_cache.shape[2] = a.v_cache.shape[2] = 2; }),
      "q: expected whole frames of frame_tokens = 2, got 1 tokens");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.v_cache.shape[1] = 2; }),
            "v_cache: expected the shape of k_cache, (1, 3, 1, 1, 8), got (1, 2, 1, 1, 8)");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.frame_table.dtype = DType::kFloat32; }),
            "frame_table: expected dtype int32, got float32");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.lse->rank = 2; }),
            "lse: expected shape (B, NH, CQ * S) = (1, 1, 1), got (1, 1)");
}

}  // namespace
}  // namespace longwave
