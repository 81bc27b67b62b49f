// Which block attends which queries to which keys.
//
// An item is one tile of queries of one head; it has to meet all its request's key tiles. Requests
// are ordered longest first, and their items are dealt to the blocks in whole waves, so that the
// blocks of a head read the same keys at the same time. Dealing stops before any block would pass
// the mean load. The remaining items are laid end to end and cut so that every block reaches it.
// A block thus has at most two pieces that are not whole items: its first and its last cut one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace longwave::video {

struct Request {
  int index;   ///< in the batch
  int frames;  ///< cached ones; negative if the count or a slot is bad
  int tiles;   ///< of keys, the new chunk's included
};

/// A place in the line of items: `tile` key tiles into `item`.
struct Cut {
  int item;
  int tile;
};

struct Deal {
  int blocks;       ///< that get work
  int whole_items;  ///< that are dealt in waves
};

/// A piece shorter than this costs more to start and merge than it saves.
inline constexpr int kShortestShare = 4;
/// What cutting items adds to a block's time, in key tiles.
inline constexpr int kCostOfCutting = 3;

class Workload {
 public:
  /// `requests` are in order of falling `tiles`.
  constexpr Workload(std::span<const Request> requests, int items_per_request)
      : requests_(requests), items_per_request_(items_per_request) {}

  [[nodiscard]] constexpr int items() const {
    return static_cast<int>(requests_.size()) * items_per_request_;
  }
  [[nodiscard]] constexpr const Request& request_of(int item) const {
    return requests_[item / items_per_request_];
  }

  [[nodiscard]] constexpr Deal deal(int available_blocks) const {
    const std::int64_t total = total_tiles();
    const auto blocks =
        static_cast<int>(std::clamp<std::int64_t>(total / kShortestShare, 1, available_blocks));
    const std::int64_t mean = total / blocks;
    // The first block of a wave gets its longest item, so it is always the busiest.
    if (const Deal uncut{available_blocks, items()};
        dealt_tiles(uncut, 1) <= mean + kCostOfCutting) {
      return uncut;
    }
    int waves = 0;
    std::int64_t room = mean - 1;
    for (int r = 0; r < static_cast<int>(requests_.size()); ++r) {
      const int offered = dealt_items(r, {blocks, items()}, 1);
      const auto taken = std::min<std::int64_t>(offered, room / requests_[r].tiles);
      waves += static_cast<int>(taken);
      room -= taken * requests_[r].tiles;
      if (taken < offered) {
        break;
      }
    }
    return {blocks, waves * blocks};
  }

  /// Where the share of `block` in the remaining items starts, and that of the one before it ends.
  [[nodiscard]] constexpr Cut cut(const Deal& deal, int block) const {
    if (deal.whole_items == items() || block >= deal.blocks) {
      return {items(), 0};
    }
    std::int64_t position = dealt_tiles(deal, deal.blocks) + total_tiles() * block / deal.blocks -
                            dealt_tiles(deal, block);
    int r = 0;
    for (; position >= std::int64_t{requests_[r].tiles} * items_per_request_; ++r) {
      position -= std::int64_t{requests_[r].tiles} * items_per_request_;
    }
    return {r * items_per_request_ + static_cast<int>(position / requests_[r].tiles),
            static_cast<int>(position % requests_[r].tiles)};
  }

 private:
  [[nodiscard]] constexpr std::int64_t total_tiles() const {
    std::int64_t tiles = 0;
    for (const Request& request : requests_) {
      tiles += request.tiles;
    }
    return tiles * items_per_request_;
  }

  /// How many items of request `r` the first `blocks` blocks are dealt.
  [[nodiscard]] constexpr int dealt_items(int r, const Deal& deal, int blocks) const {
    const auto before = [&](int item) {
      item = std::min(item, deal.whole_items);
      return item / deal.blocks * blocks + std::min(item % deal.blocks, blocks);
    };
    return before((r + 1) * items_per_request_) - before(r * items_per_request_);
  }

  [[nodiscard]] constexpr std::int64_t dealt_tiles(const Deal& deal, int blocks) const {
    std::int64_t tiles = 0;
    for (int r = 0; r < static_cast<int>(requests_.size()); ++r) {
      tiles += std::int64_t{requests_[r].tiles} * dealt_items(r, deal, blocks);
    }
    return tiles;
  }

  std::span<const Request> requests_;
  int items_per_request_;
};

/// The part of an item that one block computes.
struct Piece {
  int item = 0;
  int first_tile = 0;
  int tiles = 0;     ///< 0 when the block has nothing left
  int rotation = 0;  ///< the walk starts this far in, and wraps around
  /// The blocks that share the item; the same for a whole one.
  int first_block = 0;
  int last_block = 0;

  [[nodiscard]] constexpr int tile(int step) const {
    return first_tile + (rotation + step) % tiles;
  }
};

/// Where `block` parks its result for an item that `first_block` begins.
constexpr int partial_slot(int block, int first_block) {
  return 2 * block + (block == first_block ? 1 : 0);
}

/// The pieces of one block, in order. `cuts` has an entry for each block and one more.
class PieceWalk {
 public:
  constexpr PieceWalk(const Workload& workload, const Deal& deal, const Cut* cuts, int block)
      : workload_(workload),
        deal_(deal),
        cuts_(cuts),
        block_(block),
        next_whole_(block < deal.blocks ? block : deal.whole_items),
        next_cut_(cuts[block].item) {}

  constexpr Piece next() {
    if (next_whole_ < deal_.whole_items) {
      const int item = next_whole_;
      next_whole_ += deal_.blocks;
      return {item, 0, workload_.request_of(item).tiles, 0, block_, block_};
    }
    const Cut start = cuts_[block_];
    const Cut stop = cuts_[block_ + 1];
    const int item = next_cut_++;
    if (item > stop.item || (item == stop.item && stop.tile == 0)) {
      return {};
    }
    const int length = workload_.request_of(item).tiles;
    const int begin = item == start.item ? start.tile : 0;
    const int end = item == stop.item ? stop.tile : length;

    // Softmax takes keys in any order, so choose the one that keeps blocks in step for L2. The
    // piece that opens a block takes an item's first keys and the one that closes a block its
    // last; any other is rotated to be at the key that the clock says.
    Piece piece{item, length - end, end - begin, 0, block_, block_};
    if (begin > 0 || end == length) {
      piece.rotation = (elapsed_ + piece.tiles - piece.first_tile % piece.tiles) % piece.tiles;
    }
    elapsed_ += piece.tiles;
    while (cuts_[piece.first_block].item == item && cuts_[piece.first_block].tile > 0) {
      --piece.first_block;
    }
    while (cuts_[piece.last_block + 1].item == item) {
      ++piece.last_block;
    }
    return piece;
  }

 private:
  Workload workload_;
  Deal deal_;
  const Cut* cuts_;
  int block_;
  int next_whole_;
  int next_cut_;
  int elapsed_ = 0;
};

}  // namespace longwave::video
