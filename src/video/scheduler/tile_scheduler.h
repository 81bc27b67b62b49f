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
  int index;      ///< in the batch
  int frames;     ///< cached ones; negative if the count or a slot is bad
  int key_tiles;  ///< of keys, the new chunk's included
};

/// A place in the line of items: `tile` key tiles into `item`.
struct SplitPoint {
  int output_tile;
  int key_tile;
};

struct Partition {
  int blocks;               ///< that get work
  int data_parallel_tiles;  ///< that are dealt in waves
};

/// A piece shorter than this costs more to start and merge than it saves.
inline constexpr int kMinKeyTilesPerBlock = 4;
/// What cutting items adds to a block's time, in key tiles.
inline constexpr int kSplitCost = 3;

class Workload {
 public:
  /// `requests` are in order of falling `tiles`.
  constexpr Workload(std::span<const Request> requests, int output_tiles_per_request)
      : requests_(requests), output_tiles_per_request_(output_tiles_per_request) {}

  [[nodiscard]] constexpr int output_tiles() const {
    return static_cast<int>(requests_.size()) * output_tiles_per_request_;
  }
  [[nodiscard]] constexpr const Request& request_of(int output_tile) const {
    return requests_[output_tile / output_tiles_per_request_];
  }

  [[nodiscard]] constexpr Partition partition(int available_blocks) const {
    const std::int64_t total = total_load();
    const auto blocks = static_cast<int>(
        std::clamp<std::int64_t>(total / kMinKeyTilesPerBlock, 1, available_blocks));
    const std::int64_t mean = total / blocks;
    // The first block of a wave gets its longest item, so it is always the busiest.
    if (const Partition unsplit{available_blocks, output_tiles()};
        data_parallel_load(unsplit, 1) <= mean + kSplitCost) {
      return unsplit;
    }
    int waves = 0;
    std::int64_t room = mean - 1;
    for (int r = 0; r < static_cast<int>(requests_.size()); ++r) {
      const int offered = data_parallel_count(r, {blocks, output_tiles()}, 1);
      const auto taken = std::min<std::int64_t>(offered, room / requests_[r].key_tiles);
      waves += static_cast<int>(taken);
      room -= taken * requests_[r].key_tiles;
      if (taken < offered) {
        break;
      }
    }
    return {blocks, waves * blocks};
  }

  /// Where the share of `block` in the remaining items starts, and that of the one before it ends.
  [[nodiscard]] constexpr SplitPoint stream_k_split(const Partition& partition, int block) const {
    if (partition.data_parallel_tiles == output_tiles() || block >= partition.blocks) {
      return {output_tiles(), 0};
    }
    std::int64_t position = data_parallel_load(partition, partition.blocks) +
                            total_load() * block / partition.blocks -
                            data_parallel_load(partition, block);
    int r = 0;
    for (; position >= std::int64_t{requests_[r].key_tiles} * output_tiles_per_request_; ++r) {
      position -= std::int64_t{requests_[r].key_tiles} * output_tiles_per_request_;
    }
    return {r * output_tiles_per_request_ + static_cast<int>(position / requests_[r].key_tiles),
            static_cast<int>(position % requests_[r].key_tiles)};
  }

 private:
  [[nodiscard]] constexpr std::int64_t total_load() const {
    std::int64_t key_tiles = 0;
    for (const Request& request : requests_) {
      key_tiles += request.key_tiles;
    }
    return key_tiles * output_tiles_per_request_;
  }

  /// How many items of request `r` the first `blocks` blocks are dealt.
  [[nodiscard]] constexpr int data_parallel_count(int r, const Partition& partition,
                                                  int blocks) const {
    const auto before = [&](int output_tile) {
      output_tile = std::min(output_tile, partition.data_parallel_tiles);
      return output_tile / partition.blocks * blocks +
             std::min(output_tile % partition.blocks, blocks);
    };
    return before((r + 1) * output_tiles_per_request_) - before(r * output_tiles_per_request_);
  }

  [[nodiscard]] constexpr std::int64_t data_parallel_load(const Partition& partition,
                                                          int blocks) const {
    std::int64_t key_tiles = 0;
    for (int r = 0; r < static_cast<int>(requests_.size()); ++r) {
      key_tiles += std::int64_t{requests_[r].key_tiles} * data_parallel_count(r, partition, blocks);
    }
    return key_tiles;
  }

  std::span<const Request> requests_;
  int output_tiles_per_request_;
};

/// The part of an item that one block computes.
struct WorkItem {
  int output_tile = 0;
  int first_key_tile = 0;
  int key_tiles = 0;  ///< 0 when the block has nothing left
  int rotation = 0;   ///< the walk starts this far in, and wraps around
  /// The blocks that share the item; the same for a whole one.
  int first_block = 0;
  int last_block = 0;

  [[nodiscard]] constexpr int key_tile(int step) const {
    return first_key_tile + (rotation + step) % key_tiles;
  }
};

/// Where `block` parks its result for an item that `first_block` begins.
constexpr int partial_index(int block, int first_block) {
  return 2 * block + (block == first_block ? 1 : 0);
}

/// The pieces of one block, in order. `cuts` has an entry for each block and one more.
class TileScheduler {
 public:
  constexpr TileScheduler(const Workload& workload, const Partition& partition,
                          const SplitPoint* splits, int block)
      : workload_(workload),
        partition_(partition),
        splits_(splits),
        block_(block),
        next_data_parallel_(block < partition.blocks ? block : partition.data_parallel_tiles),
        next_stream_k_(splits[block].output_tile) {}

  constexpr WorkItem next() {
    if (next_data_parallel_ < partition_.data_parallel_tiles) {
      const int output_tile = next_data_parallel_;
      next_data_parallel_ += partition_.blocks;
      return {output_tile, 0, workload_.request_of(output_tile).key_tiles, 0, block_, block_};
    }
    const SplitPoint start = splits_[block_];
    const SplitPoint stop = splits_[block_ + 1];
    const int output_tile = next_stream_k_++;
    if (output_tile > stop.output_tile || (output_tile == stop.output_tile && stop.key_tile == 0)) {
      return {};
    }
    const int length = workload_.request_of(output_tile).key_tiles;
    const int begin = output_tile == start.output_tile ? start.key_tile : 0;
    const int end = output_tile == stop.output_tile ? stop.key_tile : length;

    // Softmax takes keys in any order, so choose the one that keeps blocks in step for L2. The
    // piece that opens a block takes an item's first keys and the one that closes a block its
    // last; any other is rotated to be at the key that the clock says.
    WorkItem item{output_tile, length - end, end - begin, 0, block_, block_};
    if (begin > 0 || end == length) {
      item.rotation =
          (elapsed_ + item.key_tiles - item.first_key_tile % item.key_tiles) % item.key_tiles;
    }
    elapsed_ += item.key_tiles;
    while (splits_[item.first_block].output_tile == output_tile &&
           splits_[item.first_block].key_tile > 0) {
      --item.first_block;
    }
    while (splits_[item.last_block + 1].output_tile == output_tile) {
      ++item.last_block;
    }
    return item;
  }

 private:
  Workload workload_;
  Partition partition_;
  const SplitPoint* splits_;
  int block_;
  int next_data_parallel_;
  int next_stream_k_;
  int elapsed_ = 0;
};

}  // namespace longwave::video
