#include <array>
#include <random>
#include <set>

#include "common/alignment.h"
#include "cpu/elements.h"
#include "support.h"

namespace longwave {
namespace {

using testing::ElementsAre;

TEST(Views, RowsFollowAnyStrides) {
  Floats values{0, 1, 2, 3, 4, 5};
  MutableTensorView view = view_of(values, {2, 3});
  view.data = &values[4];
  view.strides = {1, -2};

  Floats row(3);
  load_row(at(view, 1), row);
  EXPECT_THAT(row, ElementsAre(5, 3, 1));
  store_row(at(view, 0), Floats{7, 8, 9});
  EXPECT_THAT(values, ElementsAre(9, 1, 8, 3, 7, 5));
}

TEST(Views, ElementsConvertToAndFromSixteenBits) {
  std::uint16_t bits = 0;
  for (const auto& [dtype, expected] :
       {std::pair(DType::kBFloat16, 0x3fc0), std::pair(DType::kFloat16, 0x3e00)}) {
    const auto element = MutableTensorView::dense(&bits, dtype, kCpu, {});
    store(element, 1.5F);
    EXPECT_EQ(bits, expected);
    EXPECT_EQ(load(element), 1.5F);
  }
}

TEST(Alignment, OnlyDenseRowsAtMultiplesOfSixteenBytesAreReadInPlace) {
  alignas(16) std::array<std::uint16_t, 2> memory{};
  const auto aligned = [&](Shape shape, std::array<std::int64_t, kMaxRank> strides, int start = 0) {
    TensorView view = TensorView::dense(&memory[start], DType::kFloat16, kCpu, shape);
    view.strides = strides;
    return has_aligned_rows(view);
  };
  EXPECT_TRUE(aligned({3, 5}, {24, 1}));
  EXPECT_TRUE(aligned({1, 8}, {3, 1}));
  EXPECT_FALSE(aligned({3, 5}, {24, 1}, 1));
  EXPECT_FALSE(aligned({3, 5}, {12, 1}));
  EXPECT_FALSE(aligned({3, 5}, {24, 2}));
  EXPECT_FALSE(aligned({3, 5}, {0, 1}));
  EXPECT_FALSE(aligned({3, 5}, {-8, 1}));
}

TEST(Alignment, ACopyPadsItsRows) {
  const PaddedLayout layout(TensorView::dense(nullptr, DType::kBFloat16, 0, {2, 3, 9}));
  EXPECT_THAT(layout.view.strides, ElementsAre(48, 16, 1, 0, 0));
  EXPECT_EQ(layout.bytes, 192);
  EXPECT_TRUE(has_aligned_rows(layout.view));
}

TEST(Views, ThatRepeatAnAddressAreKnownToOverlap) {
  std::mt19937 random(0);  // NOLINT(*-seed, cert-*)
  int apart = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    TensorView view{.rank = 3};
    for (int axis = 0; axis < 3; ++axis) {
      view.shape[axis] = random() % 4;
      view.strides[axis] = static_cast<int>(random() % 25) - 12;
    }
    const auto [a, b, c, d, e] = view.shape;
    std::set<std::int64_t> offsets;
    for (std::int64_t i = 0; i < a * b * c; ++i) {
      offsets.insert(i / (b * c) * view.strides[0] + i / c % b * view.strides[1] +
                     i % c * view.strides[2]);
    }
    EXPECT_TRUE(may_overlap_itself(view) || std::ssize(offsets) == a * b * c);
    apart += may_overlap_itself(view) ? 0 : 1;
  }
  EXPECT_GT(apart, 1000);
  EXPECT_FALSE(may_overlap_itself({.rank = 3, .shape = {4, 3, 2}, .strides = {100, 1, 3}}));
}

}  // namespace
}  // namespace longwave
