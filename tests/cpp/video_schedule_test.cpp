#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "video/scheduler/tile_scheduler.h"

namespace longwave::video {
namespace {

/// The work items of every block, for requests of these lengths in key tiles.
struct Schedule {
  Schedule(std::vector<int> lengths, int output_tiles_per_request, int blocks) : items(blocks) {
    std::ranges::sort(lengths, std::greater{});
    std::vector<Request> requests;
    for (const int tiles : lengths) {
      requests.push_back({.index = 0, .frames = 0, .key_tiles = tiles});
      key_tiles_of.insert(key_tiles_of.end(), output_tiles_per_request, tiles);
    }
    const Workload workload(requests, output_tiles_per_request);
    const Partition partition = workload.partition(blocks);
    std::vector<SplitPoint> splits(blocks + 1);
    for (int block = 0; block <= blocks; ++block) {
      splits[block] = workload.stream_k_split(partition, block);
    }
    for (int block = 0; block < blocks; ++block) {
      TileScheduler scheduler(workload, partition, splits.data(), block);
      for (WorkItem item = scheduler.next(); item.key_tiles != 0; item = scheduler.next()) {
        items[block].push_back(item);
      }
    }
  }

  [[nodiscard]] int longest_load() const {
    int longest = 0;
    for (const auto& of_block : items) {
      int load = 0;
      for (const WorkItem& item : of_block) {
        load += item.key_tiles;
      }
      longest = std::max(longest, load);
    }
    return longest;
  }

  std::vector<int> key_tiles_of;
  std::vector<std::vector<WorkItem>> items;
};

void for_random_schedules(const std::function<void(const Schedule&)>& check) {
  std::mt19937 random(7);  // NOLINT(*-seed, cert-*)
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  for (int trial = 0; trial < 1500; ++trial) {
    SCOPED_TRACE(trial);
    std::vector<int> lengths(up_to(6));
    std::ranges::generate(lengths, [&] { return up_to(trial % 2 == 0 ? 5 : 120); });
    const int output_tiles_per_request = up_to(trial % 3 == 0 ? 3 : 200);
    check(Schedule(lengths, output_tiles_per_request, trial % 5 == 0 ? up_to(8) : 132));
  }
}

TEST(VideoSchedule, EveryOutputTileVisitsEachKeyTileOnce) {
  for_random_schedules([](const Schedule& schedule) {
    std::vector<std::vector<int>> visits(schedule.key_tiles_of.size());
    for (std::size_t output_tile = 0; output_tile < visits.size(); ++output_tile) {
      visits[output_tile].resize(schedule.key_tiles_of[output_tile]);
    }
    for (const auto& of_block : schedule.items) {
      for (const WorkItem& item : of_block) {
        for (int step = 0; step < item.key_tiles; ++step) {
          ++visits.at(item.output_tile).at(item.key_tile(step));
        }
      }
    }
    for (const auto& of_tile : visits) {
      ASSERT_EQ(of_tile, std::vector<int>(of_tile.size(), 1));
    }
  });
}

TEST(VideoSchedule, StreamKItemsKnowTheirBlocksAndStorePartialsApart) {
  for_random_schedules([](const Schedule& schedule) {
    std::map<int, std::vector<int>> contributors;
    const auto blocks = static_cast<int>(schedule.items.size());
    for (int block = 0; block < blocks; ++block) {
      for (const WorkItem& item : schedule.items[block]) {
        contributors[item.output_tile].push_back(block);
      }
    }
    std::set<int> indices;
    for (int block = 0; block < blocks; ++block) {
      for (const WorkItem& item : schedule.items[block]) {
        std::vector<int> claimed(item.last_block - item.first_block + 1);
        std::iota(claimed.begin(), claimed.end(), item.first_block);
        ASSERT_EQ(claimed, contributors[item.output_tile]);
        ASSERT_TRUE(claimed.size() == 1 ||
                    indices.insert(partial_index(block, item.first_block)).second);
      }
    }
  });
}

TEST(VideoSchedule, NoBlockIsFarAboveTheMeanLoad) {
  for_random_schedules([](const Schedule& schedule) {
    const int total = std::reduce(schedule.key_tiles_of.begin(), schedule.key_tiles_of.end());
    const int mean = total / static_cast<int>(schedule.items.size());
    ASSERT_LE(schedule.longest_load(), std::max(mean, 2 * kMinKeyTilesPerBlock) + kSplitCost);
  });
}

TEST(VideoSchedule, FullWavesAreNotSplit) {
  const Schedule schedule({200}, 3 * 132, 132);
  for (const auto& of_block : schedule.items) {
    ASSERT_EQ(of_block.size(), 3);
  }
}

TEST(VideoSchedule, StreamKBlocksReadFewKeyRangesAtATime) {
  // Stream-K splits 48 output tiles between 132 blocks: three or four contribute to each.
  const Schedule schedule({200}, 132 + 48, 132);
  std::map<int, std::set<int>> tiles_at_time;
  for (const auto& of_block : schedule.items) {
    int time = 0;
    for (const WorkItem& item : of_block) {
      for (int step = 0; step < item.key_tiles; ++step) {
        tiles_at_time[time++].insert(item.key_tile(step) / 4);
      }
    }
  }
  for (const auto& [time, ranges] : tiles_at_time) {
    ASSERT_LE(ranges.size(), 8) << "at time " << time;
  }
}

}  // namespace
}  // namespace longwave::video
