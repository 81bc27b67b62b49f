#include "longwave/based.h"

#include "support.h"

namespace longwave {
namespace {

// Two tokens with K = 2 and V = 1. The first query has s = 2, so w = 5. The second has s = 0 and
// s = -2, so w = 1 twice.
class BasedTest : public testing::Test {
 protected:
  Floats q{1, 1, 1, -1}, k{1, 1, 0, 2}, v{3, 7};
  Floats o = poisoned(2);
  BasedArgs args{.q = view_of(q, {1, 2, 1, 2}),
                 .k = view_of(k, {1, 2, 1, 2}),
                 .v = view_of(v, {1, 2, 1, 1}),
                 .o = view_of(o, {1, 2, 1, 1}),
                 .scale = 1.F};
};

TEST_F(BasedTest, DividesByTheSumOfTheWeights) {
  run(args);
  EXPECT_THAT(o, is_near({3, 5}));
}

TEST_F(BasedTest, LeavesTheDivisionOutOnRequest) {
  args.use_norm = false;
  run(args);
  EXPECT_THAT(o, is_near({15, 10}));
}

TEST_F(BasedTest, WideKeysGiveTheSameWeights) {
  // Each token's first element, 64 times over: s = 2 for the first key and 0 for the second.
  args.q.shape[3] = args.k.shape[3] = 64;
  args.q.strides[3] = args.k.strides[3] = 0;
  args.scale = 1 / 32.F;
  args.use_norm = false;
  run(args);
  EXPECT_THAT(o, is_near({15, 22}));
}

TEST_F(BasedTest, WritesOnlyTheElementsOfAStridedResult) {
  o = {-1, -1, -1};
  args.o.data = &o[2];
  args.o.strides[1] = -2;
  run(args);
  EXPECT_THAT(o, is_near({5, -1, 3}));
}

TEST_F(BasedTest, AStepLeavesTheMomentsInItsState) {
  Floats state(12);
  run(BasedStepArgs{.q = args.q,
                    .k = args.k,
                    .v = args.v,
                    .o = args.o,
                    .scale = 1.F,
                    .state = view_of(state, {1, 1, based_state_rows(2), 2})});
  EXPECT_THAT(o, is_near({3, 5}));
  EXPECT_THAT(state, is_near({10, 2, 3, 1, 17, 3, 3, 1, 3, 1, 31, 5}));
}

TEST_F(BasedTest, GradientsOfTheSumOfTheOutputs) {
  // Each pair of a query and a key has d_s = (1 + s) v: 9, then 3 and -7.
  args.use_norm = false;
  run(args);
  Floats d_o{1, 1}, d_q = poisoned(4), d_k = poisoned(4), d_v = poisoned(2);
  run(BasedBackwardArgs{.q = args.q,
                        .k = args.k,
                        .v = args.v,
                        .o = args.o,
                        .d_o = view_of(d_o, {1, 2, 1, 1}),
                        .d_q = view_of(d_q, {1, 2, 1, 2}),
                        .d_k = view_of(d_k, {1, 2, 1, 2}),
                        .d_v = view_of(d_v, {1, 2, 1, 1}),
                        .scale = 1.F});
  EXPECT_THAT(d_q, is_near({9, 9, 3, -11}));
  EXPECT_THAT(d_k, is_near({12, 6, -7, 7}));
  EXPECT_THAT(d_v, is_near({6, 1}));
}

TEST_F(BasedTest, RefusalsNameTheArgument) {
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.q.shape[3] = 129; }),
            "q: expected K from 1 to 128, got 129");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.q.dtype = DType::kInt32; }),
            "q: expected dtype bfloat16, float16 or float32, got int32");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.v.shape[2] = 2; }),
            "v: expected shape (B, T, H, V) = (1, 2, 1, *), got (1, 2, 2, 1)");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.o.dtype = DType::kBFloat16; }),
            "o: expected the dtype of v, float32, got bfloat16");
}

TEST_F(BasedTest, AViewMustDescribeMemory) {
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.k.data = nullptr; }),
            "k: expected the address of a tensor, got a null pointer");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.k.rank = 6; }),
            "k: expected at most 5 axes, got 6");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.q.shape[1] = -2; }),
            "q: expected extents of 0 or more, got -2");
  EXPECT_THAT(
      refusal_after(args, [](auto& a) { a.v.data = static_cast<const char*>(a.v.data) + 1; }),
      testing::StartsWith("v: expected an address aligned for float32"));
}

#if !LONGWAVE_CUDA
TEST_F(BasedTest, GpuTensorsAreUnsupportedWithoutCuda) {
  args.q.device = args.k.device = args.v.device = args.o.device = 0;
  EXPECT_THROW(run(args), Unsupported);
}
#endif

}  // namespace
}  // namespace longwave
