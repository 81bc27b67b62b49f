#include "longwave/comba.h"

#include <cstdlib>
#include <iostream>

#include "support.h"

namespace longwave {
namespace {

// Two tokens with K = 2 and V = 1. The first writes u = 0.5 * 4, so S = (2, 0) and o = 2. The
// second halves S, reads 1 * 3 from it and writes u = 2 (5 - 3), so S = (1, 4) and o = 1 + 2 * 4.
class CombaTest : public testing::Test {
 protected:
  Floats q{1, 1, 1, 2}, k{1, 0, 0, 1}, p{9, 9, 3, 7};
  Floats v{4, 5}, beta{0.5, 2}, g{-1, std::log(0.5F)};
  Floats o = poisoned(2);
  CombaArgs args{.q = view_of(q, {1, 2, 1, 2}),
                 .k = view_of(k, {1, 2, 1, 2}),
                 .v = view_of(v, {1, 2, 1, 1}),
                 .p = view_of(p, {1, 2, 1, 2}),
                 .beta = view_of(beta, {1, 2, 1}),
                 .g = view_of(g, {1, 2, 1}),
                 .o = view_of(o, {1, 2, 1, 1}),
                 .scale = 1.F};
};

TEST_F(CombaTest, ReadsTheStateAfterItsDecay) {
  run(args);
  EXPECT_THAT(o, is_near({2, 9}));
}

TEST_F(CombaTest, ReadsTheStateBeforeItsDecayOnRequest) {
  // The second token reads 2 * 3 and writes u = 2 (5 - 6).
  args.read = CombaRead::kBeforeDecay;
  run(args);
  EXPECT_THAT(o, is_near({2, 1 - 2 * 2}));
}

TEST_F(CombaTest, PackedSequencesHaveStatesOfTheirOwn) {
  Ints bounds{0, 1, 1};
  Floats initial{0, 0, 7, 8}, final = poisoned(4);
  args.cu_seqlens = view_of(bounds, {3});
  args.initial_state = view_of(initial, {2, 1, 2, 1});
  args.final_state = view_of(final, {2, 1, 2, 1});
  run(args);
  EXPECT_THAT(o, is_near({2, 0}));
  EXPECT_THAT(final, is_near({2, 0, 7, 8}));
}

TEST_F(CombaTest, AStepUpdatesItsSlotInPlace) {
  Ints slots{1};
  Floats pool{7, 8, 0, 0};
  run(CombaStepArgs{.q = args.q,
                    .k = args.k,
                    .v = args.v,
                    .p = args.p,
                    .beta = args.beta,
                    .g = args.g,
                    .o = args.o,
                    .scale = args.scale,
                    .state = view_of(pool, {2, 1, 2, 1}),
                    .state_indices = view_of(slots, {1})});
  EXPECT_THAT(o, is_near({2, 9}));
  EXPECT_THAT(pool, is_near({7, 8, 1, 4}));
}

TEST_F(CombaTest, APrefillAdvancesItsSlotUnlessItIsRefused) {
  Ints slots{-1, 1}, bounds{0, 0, 2}, rows{1, 0};
  Floats pool{7, 8, 0, 0};
  const CombaPrefillArgs prefill{.q = args.q,
                                 .k = args.k,
                                 .v = args.v,
                                 .p = args.p,
                                 .beta = args.beta,
                                 .g = args.g,
                                 .o = args.o,
                                 .scale = args.scale,
                                 .state = view_of(pool, {2, 1, 2, 1}),
                                 .state_indices = view_of(slots, {2}),
                                 .cu_seqlens = view_of(bounds, {3})};
  const TensorView checkpoints = view_of(rows, {1, 2});
  EXPECT_THAT(refusal_after(prefill, [&](auto& a) { a.checkpoints = checkpoints; }),
              testing::StartsWith("checkpoints[0]: expected an end"));
  EXPECT_THAT(pool, is_near({7, 8, 0, 0}));
  run(prefill);
  EXPECT_THAT(o, is_near({2, 9}));
  EXPECT_THAT(pool, is_near({7, 8, 1, 4}));
}

TEST_F(CombaTest, ScalesByTheInverseRootOfKByDefault) {
  args.scale.reset();
  run(args);
  EXPECT_THAT(o, is_near({2 / std::sqrt(2.F), 9 / std::sqrt(2.F)}));
}

TEST_F(CombaTest, AGateOfMinusInfinityForgetsEverything) {
  g[1] = -INFINITY;
  run(args);
  EXPECT_THAT(o, is_near({2, 20}));
}

TEST_F(CombaTest, ValueHeadsShareTheirKeyHead) {
  // One token with two key heads, whose q . k are 1 and 2, and four value heads.
  args.q = view_of(q, {1, 1, 2, 2});
  args.p = args.k = view_of(k, {1, 1, 2, 2});
  v = {1, 2, 3, 4};
  o = poisoned(4);
  args.v = view_of(v, {1, 1, 4, 1});
  args.o = view_of(o, {1, 1, 4, 1});
  args.beta = view_of(beta, {1, 1, 4});
  args.g = view_of(g, {1, 1, 4});
  args.beta.strides = args.g.strides = {};
  run(args);
  EXPECT_THAT(o, is_near({0.5, 1, 3, 4}));
}

TEST_F(CombaTest, AnEmptyBatchNeedsNoMemory) {
  for (TensorView* view : {&args.q, &args.k, &args.v, &*args.p, &args.beta, &args.g}) {
    view->shape[0] = 0;
    view->data = nullptr;
  }
  args.o.shape[0] = 0;
  args.o.data = nullptr;
  EXPECT_EQ(workspace_bytes(args), 0U);
  EXPECT_NO_THROW(run(args));
}

TEST_F(CombaTest, RefusalsNameTheArgument) {
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.q.shape[3] = 257; }),
            "q: expected K from 1 to 256, got 257");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.v.shape[3] = 513; }),
            "v: expected V from 0 to 512, got 513");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.p->shape[1] = 1; }),
            "p: expected the shape of q, (1, 2, 1, 2), got (1, 1, 1, 2)");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.q.shape[2] = a.k.shape[2] = a.p->shape[2] = 2; }),
            "v: expected a multiple of the 2 heads of q, got 1");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.g.rank = 2; }),
            "g: expected shape (B, T, HV) = (1, 2, 1), got (1, 2)");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.beta.dtype = DType::kFloat16; }),
            "beta: expected float32 or the dtype of v, float32, got float16");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.k.device = 1; }),
            "k: expected the device of q, cpu, got cuda:1");
  EXPECT_THAT(o, testing::Each(testing::IsNan()));
}

TEST_F(CombaTest, APositiveGateIsRefusedWhenChecksAreOn) {
  g[1] = 0.25;
  // The environment is read once, so the call needs a fresh process.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run_checked = [&] {
    setenv("LONGWAVE_CHECK", "1", 1);
    std::cerr << refusal_of([&] { run(args); });
    std::exit(0);
  };
  EXPECT_EXIT(run_checked(), testing::ExitedWithCode(0),
              testing::HasSubstr("g[0, 1, 0]: expected a log gate in [-inf, 0], got 0.25"));
}

// The loss is the second output, q2 . (d k1 u1 + k2 u2), with d = 0.5, u1 = 2, u2 = 4 and
// u2 = beta2 (v2 - d p2 . k1 u1). So d_u2 = 2, d_v2 = 4, and the first state has the gradient
// d (q2 - 4 p2) = (-5.5, -13).
class CombaBackwardTest : public CombaTest {
 protected:
  Floats d_o{0, 1};
  Floats d_q = poisoned(4), d_k = poisoned(4), d_p = poisoned(4);
  Floats d_v = poisoned(2), d_beta = poisoned(2), d_g = poisoned(2);
  CombaBackwardArgs backward{.q = args.q,
                             .k = args.k,
                             .v = args.v,
                             .p = args.p,
                             .beta = args.beta,
                             .g = args.g,
                             .d_o = view_of(d_o, {1, 2, 1, 1}),
                             .d_q = view_of(d_q, {1, 2, 1, 2}),
                             .d_k = view_of(d_k, {1, 2, 1, 2}),
                             .d_v = view_of(d_v, {1, 2, 1, 1}),
                             .d_p = view_of(d_p, {1, 2, 1, 2}),
                             .d_beta = view_of(d_beta, {1, 2, 1}),
                             .d_g = view_of(d_g, {1, 2, 1}),
                             .scale = args.scale};
};

TEST_F(CombaBackwardTest, ReachesEveryInput) {
  run(backward);
  EXPECT_THAT(d_q, is_near({0, 0, 1, 4}));
  EXPECT_THAT(d_k, is_near({-11, -26, 4, 8}));
  EXPECT_THAT(d_v, is_near({-2.75, 4}));
  EXPECT_THAT(d_p, is_near({0, 0, -4, 0}));
  EXPECT_THAT(d_beta, is_near({-22, 4}));
  EXPECT_THAT(d_g, is_near({0, -11}));
}

TEST_F(CombaBackwardTest, AGateOfMinusInfinityAndAStepOfZeroHaveFiniteGradients) {
  g[1] = -INFINITY;
  beta[1] = 0;
  run(backward);
  EXPECT_THAT(d_k, is_near({0, 0, 0, 0}));
  EXPECT_THAT(d_beta, is_near({0, 2 * 5}));
  EXPECT_THAT(d_g, is_near({0, 0}));
}

TEST_F(CombaBackwardTest, AnEmptySequenceHandsItsGradientOnAndTheTailGetsZeros) {
  Ints bounds{0, 0};
  Floats d_final{7, 8}, d_initial = poisoned(2);
  backward.cu_seqlens = view_of(bounds, {2});
  backward.d_final_state = view_of(d_final, {1, 1, 2, 1});
  backward.d_initial_state = view_of(d_initial, {1, 1, 2, 1});
  run(backward);
  EXPECT_EQ(d_initial, d_final);
  for (const Floats& gradient : {d_q, d_k, d_v, d_p, d_beta, d_g}) {
    EXPECT_THAT(gradient, testing::Each(0));
  }
}

TEST_F(CombaBackwardTest, RefusalsNameTheArgument) {
  EXPECT_EQ(refusal_after(backward, [](auto& a) { a.d_p.reset(); }),
            "d_p: expected a tensor with p, got none");
  EXPECT_EQ(refusal_after(backward, [](auto& a) { a.p.reset(); }),
            "d_p: expected none without p, got a tensor");
  EXPECT_EQ(refusal_after(backward, [](auto& a) { a.d_g.shape[1] = 1; }),
            "d_g: expected the shape of g, (1, 2, 1), got (1, 1, 1)");
  EXPECT_EQ(refusal_after(backward, [](auto& a) { a.d_o.device = 1; }),
            "d_o: expected the device of v, cpu, got cuda:1");
  EXPECT_EQ(refusal_after(backward, [](auto& a) { a.d_initial_state = a.d_q; }),
            "d_initial_state: expected shape (N, HV, K, V) = (1, 1, 2, 1), got (1, 2, 1, 2)");
  Ints bounds{0, 3};
  backward.cu_seqlens = view_of(bounds, {2});
  EXPECT_THAT(refusal_of([&] { run(backward); }), testing::StartsWith("cu_seqlens"));
  EXPECT_THAT(d_q, testing::Each(testing::IsNan()));
}

}  // namespace
}  // namespace longwave
