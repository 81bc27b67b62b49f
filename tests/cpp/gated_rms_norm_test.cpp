#include "longwave/gated_rms_norm.h"

#include "support.h"

namespace longwave {
namespace {

// One row with a root mean square of 5. Its gates' sigmoids are 1/2 and 1.
class GatedRmsNormTest : public testing::Test {
 protected:
  Floats x{1, 7}, gate{0, 30}, weight{10, 1};
  Floats y = poisoned(2);
  GatedRmsNormArgs args{.x = view_of(x, {2}),
                        .gate = view_of(gate, {2}),
                        .weight = view_of(weight, {2}),
                        .y = view_of(y, {2}),
                        .eps = 0};
};

TEST_F(GatedRmsNormTest, GatesBySiluOrBySigmoid) {
  run(args);
  EXPECT_THAT(y, is_near({0, 42}));
  args.activation = NormGate::kSigmoid;
  run(args);
  EXPECT_THAT(y, is_near({1, 1.4F}));
}

TEST_F(GatedRmsNormTest, HasGradients) {
  Floats d_y{1, 0};
  Floats d_x = poisoned(2), d_gate = poisoned(2), d_weight = poisoned(2);
  run(GatedRmsNormBackwardArgs{.x = args.x,
                               .gate = args.gate,
                               .weight = args.weight,
                               .d_y = view_of(d_y, {2}),
                               .d_x = view_of(d_x, {2}),
                               .d_gate = view_of(d_gate, {2}),
                               .d_weight = view_of(d_weight, {2}),
                               .eps = 0,
                               .activation = NormGate::kSigmoid});
  EXPECT_THAT(d_x, is_near({0.98F, -0.14F}));
  EXPECT_THAT(d_gate, is_near({0.5F, 0}));
  EXPECT_THAT(d_weight, is_near({0.1F, 0}));
}

TEST_F(GatedRmsNormTest, RefusesAResultOfAnotherShape) {
  EXPECT_THAT(refusal_after(args, [](auto& spoilt) { spoilt.y.shape[0] = 1; }),
              testing::StartsWith("y: expected"));
}

}  // namespace
}  // namespace longwave
