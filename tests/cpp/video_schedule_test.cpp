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

/// The pieces of every block, for requests of these lengths in key tiles.
struct Schedule {
  Schedule(std::vector<int> lengths, int items_per_request, int blocks) : pieces(blocks) {
    std::ranges::sort(lengths, std::greater{});
    std::vector<Request> requests;
    for (const int tiles : lengths) {
      requests.push_back({.index = 0, .frames = 0, .tiles = tiles});
      item_tiles.insert(item_tiles.end(), items_per_request, tiles);
    }
    const Workload workload(requests, items_per_request);
    const Deal deal = workload.deal(blocks);
    std::vector<Cut> cuts(blocks + 1);
    for (int block = 0; block <= blocks; ++block) {
      cuts[block] = workload.cut(deal, block);
    }
    for (int block = 0; block < blocks; ++block) {
      PieceWalk walk(workload, deal, cuts.data(), block);
      for (Piece piece = walk.next(); piece.tiles != 0; piece = walk.next()) {
        pieces[block].push_back(piece);
      }
    }
  }

  [[nodiscard]] int longest_load() const {
    int longest = 0;
    for (const auto& of_block : pieces) {
      int load = 0;
      for (const Piece& piece : of_block) {
        load += piece.tiles;
      }
      longest = std::max(longest, load);
    }
    return longest;
  }

  std::vector<int> item_tiles;
  std::vector<std::vector<Piece>> pieces;
};

void for_random_schedules(const std::function<void(const Schedule&)>& check) {
  std::mt19937 random(7);  // NOLINT(*-seed, cert-*)
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  for (int trial = 0; trial < 1500; ++trial) {
    SCOPED_TRACE(trial);
    std::vector<int> lengths(up_to(6));
    std::ranges::generate(lengths, [&] { return up_to(trial % 2 == 0 ? 5 : 120); });
    const int items_per_request = up_to(trial % 3 == 0 ? 3 : 200);
    check(Schedule(lengths, items_per_request, trial % 5 == 0 ? up_to(8) : 132));
  }
}

TEST(VideoSchedule, EveryKeyTileOfEveryItemIsMetOnce) {
  for_random_schedules([](const Schedule& schedule) {
    std::vector<std::vector<int>> visits(schedule.item_tiles.size());
    for (std::size_t item = 0; item < visits.size(); ++item) {
      visits[item].resize(schedule.item_tiles[item]);
    }
    for (const auto& of_block : schedule.pieces) {
      for (const Piece& piece : of_block) {
        for (int step = 0; step < piece.tiles; ++step) {
          ++visits.at(piece.item).at(piece.tile(step));
        }
      }
    }
    for (const auto& of_item : visits) {
      ASSERT_EQ(of_item, std::vector<int>(of_item.size(), 1));
    }
  });
}

TEST(VideoSchedule, PiecesKnowTheirSharersAndParkApart) {
  for_random_schedules([](const Schedule& schedule) {
    std::map<int, std::vector<int>> sharers;
    const auto blocks = static_cast<int>(schedule.pieces.size());
    for (int block = 0; block < blocks; ++block) {
      for (const Piece& piece : schedule.pieces[block]) {
        sharers[piece.item].push_back(block);
      }
    }
    std::set<int> slots;
    for (int block = 0; block < blocks; ++block) {
      for (const Piece& piece : schedule.pieces[block]) {
        std::vector<int> claimed(piece.last_block - piece.first_block + 1);
        std::iota(claimed.begin(), claimed.end(), piece.first_block);
        ASSERT_EQ(claimed, sharers[piece.item]);
        ASSERT_TRUE(claimed.size() == 1 ||
                    slots.insert(partial_slot(block, piece.first_block)).second);
      }
    }
  });
}

TEST(VideoSchedule, NoBlockIsFarAboveTheMeanLoad) {
  for_random_schedules([](const Schedule& schedule) {
    const int total = std::reduce(schedule.item_tiles.begin(), schedule.item_tiles.end());
    const int mean = total / static_cast<int>(schedule.pieces.size());
    ASSERT_LE(schedule.longest_load(), std::max(mean, 2 * kShortestShare) + kCostOfCutting);
  });
}

TEST(VideoSchedule, FullWavesAreNotCut) {
  const Schedule schedule({200}, 3 * 132, 132);
  for (const auto& of_block : schedule.pieces) {
    ASSERT_EQ(of_block.size(), 3);
  }
}

TEST(VideoSchedule, BlocksThatShareItemsReadFewPlacesAtATime) {
  // 48 items are left for 132 blocks: three or four share each.
  const Schedule schedule({200}, 132 + 48, 132);
  std::map<int, std::set<int>> tiles_at_time;
  for (const auto& of_block : schedule.pieces) {
    int time = 0;
    for (const Piece& piece : of_block) {
      for (int step = 0; step < piece.tiles; ++step) {
        tiles_at_time[time++].insert(piece.tile(step) / 4);
      }
    }
  }
  for (const auto& [time, places] : tiles_at_time) {
    ASSERT_LE(places.size(), 8) << "at time " << time;
  }
}

}  // namespace
}  // namespace longwave::video
