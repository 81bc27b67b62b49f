#include "longwave/short_conv.h"

#include <random>

#include "conv/plan.h"
#include "support.h"

namespace longwave {
namespace {

// One channel, with y[t] = 1 + 10 x[t - 1] + x[t].
class ShortConvTest : public testing::Test {
 protected:
  Floats x{1, 2, 3, 4}, weight{10, 1}, bias{1};
  Floats y = poisoned(4);
  Ints bounds{0, 2, 3};
  ShortConvArgs args{.x = view_of(x, {1, 4, 1}),
                     .weight = view_of(weight, {1, 2}),
                     .bias = view_of(bias, {1}),
                     .y = view_of(y, {1, 4, 1}),
                     .silu = false};
};

TEST_F(ShortConvTest, StartsFromZero) {
  run(args);
  EXPECT_THAT(y, is_near({2, 13, 24, 35}));
}

TEST_F(ShortConvTest, ReadsNothingAcrossASequencesStart) {
  args.cu_seqlens = view_of(bounds, {3});
  run(args);
  EXPECT_THAT(y, is_near({2, 13, 4, 0}));
}

TEST_F(ShortConvTest, AdvancesAStateOfEitherWidth) {
  Floats state{7, 5};
  args.state = view_of(state, {1, 1, 2});
  EXPECT_THAT(refusal_of([&] { run(args); }), testing::StartsWith("state: expected"));
  args.wide_state = true;
  run(args);
  EXPECT_THAT(y, is_near({52, 13, 24, 35}));
  EXPECT_THAT(state, is_near({3, 4}));
}

TEST_F(ShortConvTest, HasGradients) {
  Floats d_y{1, 1, 2, NAN};
  Floats d_x = poisoned(4), d_weight = poisoned(2), d_bias = poisoned(1);
  run(ShortConvBackwardArgs{.x = args.x,
                            .weight = args.weight,
                            .bias = args.bias,
                            .d_y = view_of(d_y, {1, 4, 1}),
                            .d_x = view_of(d_x, {1, 4, 1}),
                            .d_weight = view_of(d_weight, {1, 2}),
                            .d_bias = view_of(d_bias, {1}),
                            .silu = false,
                            .cu_seqlens = view_of(bounds, {3})});
  EXPECT_THAT(d_x, is_near({11, 1, 2, 0}));
  EXPECT_THAT(d_weight, is_near({1, 9}));
  EXPECT_THAT(d_bias, is_near({4}));
}

TEST(TokenTilesTest, CoverEachTokenOfAVarlenBatchOnce) {
  std::mt19937 random(1);  // NOLINT(*-seed, cert-*)
  for (int trial = 0; trial < 200; ++trial) {
    Ints bounds{0};
    for (unsigned count = random() % 8; count > 0; --count) {
      bounds.push_back(bounds.back() + static_cast<int>(random() % 3 * (random() % 40)));
    }
    Floats visits(bounds.back() + random() % 50);
    const conv::TokenTiles tiles{Sequences(view_of(visits, {1, std::ssize(visits), 1}),
                                           view_of(bounds, {std::ssize(bounds)})),
                                 16};
    for (unsigned index = 0; index < tiles.count(); ++index) {
      const conv::TokenTile tile = tiles[index];
      for (int t = 0; t < tile.span.length; ++t) {
        ++visits.at(tile.span.first + t);
      }
      if (tile.rest > 0) {
        EXPECT_EQ(tile.span.first - tile.before, bounds[tile.sequence]);
        EXPECT_EQ(tile.span.first + tile.rest, bounds[tile.sequence + 1]);
      }
    }
    EXPECT_THAT(visits, testing::Each(1));
  }
}

}  // namespace
}  // namespace longwave
