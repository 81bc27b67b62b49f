#include "longwave/frame_cache.h"

#include <limits>
#include <numeric>
#include <random>

#include "frame_cache/stamps.h"
#include "frame_cache/window.h"
#include "longwave/video.h"
#include "support.h"

namespace longwave {
namespace {

using frame_cache::kNoSlot;
using frame_cache::Placement;
using frame_cache::Window;

/// The frames that a pool holds, in the order of the table.
std::vector<int> read_through_table(const Window& window, std::int64_t seen, const Ints& pool) {
  std::vector<int> frames(window.held(seen));
  for (std::size_t position = 0; position < frames.size(); ++position) {
    frames[position] = pool.at(window.slot_at(position, seen));
  }
  return frames;
}

TEST(Window, BehavesAsAListThatDropsItsOldestFrameAfterTheSink) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto up_to = [&](int most) { return std::uniform_int_distribution(0, most)(random); };
  for (int capacity = 1; capacity <= 12; ++capacity) {
    for (int sink = 0; sink < capacity; ++sink) {
      const Window window{capacity, sink};
      Ints list, pool(capacity);
      int seen = 0, label = 0;
      for (int step = 0; step < 60; ++step) {
        const int appended = up_to(capacity - sink);
        for (int index = 0; index < appended; ++index) {
          pool.at(Placement{window, true, 0}.slot(index, seen)) = ++label;
          list.push_back(label);
          if (std::ssize(list) > capacity) {
            list.erase(list.begin() + sink);
          }
        }
        seen += appended;
        ASSERT_EQ(read_through_table(window, seen, pool), list);

        const int held = static_cast<int>(list.size());
        const int first = up_to(held);
        const Placement rewrite{window, false, step % 2 == 0 ? first : first - held};
        for (int index = up_to(held - first) - 1; index >= 0; --index) {
          pool.at(rewrite.slot(index, seen)) = list[first + index] = ++label;
        }
        ASSERT_EQ(read_through_table(window, seen, pool), list);
      }
    }
  }
}

TEST(Window, NoCountLeadsOutsideThePool) {
  using Limits = std::numeric_limits<std::int64_t>;
  for (const std::int64_t seen :
       Shape{Limits::min(), -1, 0, 2, 1LL << 31, frame_cache::kMostFramesSeen, Limits::max()}) {
    for (int start = -5; start <= 5; ++start) {
      for (const bool appends : {false, true}) {
        EXPECT_THAT((Placement{{5, 2}, appends, start}.slot(2, seen)),
                    testing::AllOf(testing::Ge(kNoSlot), testing::Lt(5)));
      }
    }
  }
}

// One request with room for 3 frames, one of them a sink. A frame is one token of 8 channels.
class FrameCacheTest : public testing::Test {
 protected:
  Floats keys = poisoned(24), values = poisoned(24), chunk = Floats(16);
  Ints table = Ints(3), held{0};
  std::int64_t seen = 0;
  FrameWriteArgs args{
      .cache = {.k_cache = view_of(keys, {1, 3, 1, 1, 8}),
                .v_cache = view_of(values, {1, 3, 1, 1, 8}),
                .frame_table = view_of(table, {1, 3}),
                .cache_frames = view_of(held, {1}),
                .frames_seen = MutableTensorView::dense(&seen, DType::kInt64, kCpu, {1}),
                .sink = 1},
      .k = view_of(chunk, {1, 2, 1, 8}),
      .v = view_of(chunk, {1, 2, 1, 8})};
};

TEST_F(FrameCacheTest, ANewFrameTakesTheSlotOfTheOldestAfterTheSink) {
  for (const float first : {0.F, 16.F}) {
    std::iota(chunk.begin(), chunk.end(), first);
    run(args);
  }
  EXPECT_EQ(seen, 4);
  EXPECT_EQ(held, Ints{3});
  EXPECT_EQ(table, (Ints{0, 2, 1}));
  EXPECT_EQ((Floats{keys[0], keys[8], keys[16]}), (Floats{0, 24, 16}));
  EXPECT_EQ(values, keys);
}

class StampTest : public FrameCacheTest {
 protected:
  using Stamps = std::vector<std::int64_t>;

  static MutableTensorView stamps_view(Stamps& values) {
    return MutableTensorView::dense(values.data(), DType::kInt64, kCpu, {1, 3});
  }

  Stamps stamps = Stamps(3), old_stamps{1, 1, 0};
  Ints old_table{0, 1, 2}, old_held{2}, checked{99};
  FrameCheckArgs check{.frame_table = view_of(old_table, {1, 3}),
                       .cache_frames = view_of(old_held, {1}),
                       .stamps = stamps_view(old_stamps),
                       .current_stamps = stamps_view(stamps),
                       .checked_frames = view_of(checked, {1})};

  /// Appends the two frames that the old tables describe. Later chunks have one frame.
  void SetUp() override {
    args.cache.stamps = stamps_view(stamps);
    run(args);
    args.k.shape[1] = args.v.shape[1] = 1;
  }
};

TEST_F(StampTest, EachWriteRaisesTheStampOfItsSlot) {
  EXPECT_EQ(stamps, (Stamps{1, 1, 0}));
  run(args);
  run(args);
  EXPECT_EQ(stamps, (Stamps{1, 2, 1}));
  args.start = 0;
  run(args);
  EXPECT_EQ(stamps, (Stamps{2, 2, 1}));
}

TEST_F(StampTest, OnlyAWriteToACountedSlotIsRefused) {
  run(args);
  run(check);
  EXPECT_EQ(checked, Ints{2});
  run(args);
  EXPECT_EQ(refusal_of([&] { run(check); }),
            "FrameCache: expected the frames that attention reads to stay until its backward pass, "
            "got frame 1 of request 0 overwritten");
  frame_cache::FrameCheck::of(check).store_count(0, true);
  EXPECT_EQ(checked, Ints{-1});
}

TEST_F(StampTest, BadCountsAndSlotsAreLeftToAttention) {
  old_table = {-1, 3, 1 << 30};
  old_held[0] = 7;
  run(check);
  EXPECT_EQ(checked, Ints{7});
}

TEST_F(StampTest, RefusalsNameTheArgument) {
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.cache.stamps->dtype = DType::kInt32; }),
            "stamps: expected dtype int64, got int32");
  EXPECT_EQ(refusal_after(check, [](auto& a) { a.current_stamps.shape[1] = 2; }),
            "current_stamps: expected the shape of stamps, (1, 3), got (1, 2)");
}

TEST_F(FrameCacheTest, RefusalsNameTheArgumentAndChangeNothing) {
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.cache.sink = 2; }),
            "k: expected at most capacity - sink = 1 frames, got 2");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.start = -1; }),
            "start: expected a position with room for 2 of the 3 frames, got -1");
  EXPECT_EQ(
      refusal_after(args, [](auto& a) { a.start = 0; }),
      "start: expected a position with room for 2 of the 0 frames that request 0 holds, got 0");
  seen = -4;
  EXPECT_EQ(refusal_of([&] { run(args); }),
            "frames_seen[0]: expected a count in [0, 2^62], got -4");
  EXPECT_THAT(keys, testing::Each(testing::IsNan()));
}

// The same cache in 8 bits, with room for one chunk of two tokens as a single frame.
class QuantizedTest : public FrameCacheTest {
 protected:
  using Bytes = std::vector<std::uint8_t>;

  static MutableTensorView pool_view(Bytes& pool) {
    return MutableTensorView::dense(pool.data(), DType::kUInt8, kCpu,
                                    {1, 3, 1, std::ssize(pool) / 3});
  }

  QuantizedTest() {
    args.cache.k_cache = pool_view(key_bytes);
    args.cache.v_cache = pool_view(value_bytes);
    args.cache.key_centres = view_of(centres, {1, 3, 1, 8});
    args.cache.frame_tokens = 2;
    std::iota(chunk.begin(), chunk.end(), 0.F);
  }

  QuantizedFrameBytes bytes = quantized_frame_bytes(2, 8);
  Bytes key_bytes = Bytes(3 * bytes.keys), value_bytes = Bytes(3 * bytes.values);
  Floats centres = poisoned(24);
};

TEST_F(QuantizedTest, AttentionReadsWhatWasAppended) {
  run(args);
  EXPECT_EQ(held, Ints{1});
  Floats zeros(16), o = poisoned(16);
  const TensorView zero = view_of(zeros, {1, 2, 1, 8});
  run(VideoAttentionArgs{.q = zero,
                         .k_new = zero,
                         .v_new = zero,
                         .k_cache = args.cache.k_cache,
                         .v_cache = args.cache.v_cache,
                         .frame_table = args.cache.frame_table,
                         .cache_frames = args.cache.cache_frames,
                         .frame_tokens = 2,
                         .o = view_of(o, {1, 2, 1, 8}),
                         .key_centres = args.cache.key_centres});
  // Channel c is the mean of c, c + 8 and two zeros.
  o.resize(8);
  EXPECT_THAT(o, is_near({2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5}, 0.02F));
}

TEST_F(QuantizedTest, RefusalsNameTheArgumentAndChangeNothing) {
  using testing::StartsWith;
  EXPECT_THAT(refusal_after(args, [](auto& a) { a.cache.frame_tokens = 0; }),
              StartsWith("frame_tokens: "));
  EXPECT_THAT(refusal_after(args, [](auto& a) { a.cache.v_cache.shape[3] -= 16; }),
              StartsWith("v_cache: "));
  EXPECT_THAT(refusal_after(args, [](auto& a) { a.cache.key_centres->shape[1] = 2; }),
              StartsWith("k_cache: "));
  EXPECT_EQ(seen, 0);
  EXPECT_THAT(key_bytes, testing::Each(0));
}

// Two slots of two tokens. The table names slot 1, a slot out of range, and slot 0 past the count.
class ChecksumTest : public testing::Test {
 protected:
  using Sums = std::vector<std::int64_t>;

  ChecksumTest() {
    std::iota(keys.begin(), keys.end(), 1.F);
    std::iota(values.begin(), values.end(), 100.F);
  }

  Sums checksums() {
    run(args);
    return sums;
  }

  Floats keys = Floats(32), values = Floats(32);
  Ints table{1, 2, 0}, counts{2};
  Sums sums = Sums(6, -1);
  FrameChecksumArgs args{
      .k_cache = view_of(keys, {1, 2, 2, 1, 8}),
      .v_cache = view_of(values, {1, 2, 2, 1, 8}),
      .frame_table = view_of(table, {1, 3}),
      .cache_frames = view_of(counts, {1}),
      .checksums = MutableTensorView::dense(sums.data(), DType::kInt64, kCpu, {1, 3, 2})};
};

TEST_F(ChecksumTest, ChangesOnlyWithTheTokenThatItCovers) {
  using testing::ElementsAre, testing::Ne;
  const Sums before = checksums();
  EXPECT_THAT(before, ElementsAre(Ne(0), Ne(0), 0, 0, 0, 0));
  keys[0] = NAN;
  EXPECT_EQ(checksums(), before);
  values.back() += 1;
  EXPECT_THAT(checksums(), ElementsAre(before[0], Ne(before[1]), 0, 0, 0, 0));
  std::swap(keys[16], keys[17]);
  EXPECT_NE(checksums()[0], before[0]);
}

TEST_F(ChecksumTest, RefusalsNameTheArgument) {
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.checksums.shape[2] = 1; }),
            "checksums: expected shape (B, P, S) = (1, 3, 2), got (1, 3, 1)");
  EXPECT_EQ(refusal_after(args, [](auto& a) { a.checksums.dtype = DType::kInt32; }),
            "checksums: expected dtype int64, got int32");
}

}  // namespace
}  // namespace longwave
