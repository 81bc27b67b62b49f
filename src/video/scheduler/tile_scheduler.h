// The persistent tile scheduler: data-parallel waves, then a stream-K split of the remainder.
//
// An output tile is one tile of queries of one head. Its mainloop runs over all the key tiles of
// its request, and load is counted in key tiles. Requests are ordered longest first.
//
// Data-parallel   Whole output tiles go to the blocks round-robin, so that the blocks of a head
//                 read the same keys at the same time. The waves stop before any block would
//                 reach the mean load.
// Stream-K        The remaining output tiles are laid end to end, and split along the keys so that
//                 every block reaches the mean. Only a block's first and last stream-K work items
//                 can be partial. video/attention/stream_k_merge.cuh merges their results.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace longwave::video {

struct Request {
  int index;      ///< in the batch
  int frames;     ///< cached ones; negative if the count or a slot is bad
  int key_tiles;  ///< including those of the new chunk
};

/// A boundary between two blocks' stream-K ranges: `key_tile` key tiles into `output_tile`.
struct SplitPoint {
  int output_tile;
  int key_tile;
};

/// How the output tiles divide into data-parallel waves and a stream-K remainder.
struct Partition {
  int blocks;               ///< that get work
  int data_parallel_tiles;  ///< the first output tiles; the others are stream-K
};

/// With fewer key tiles, a block's prologue and merge cost more than the split saves.
inline constexpr int kMinKeyTilesPerBlock = 4;
/// What the stream-K split and merge add to a block's time, in key tiles.
inline constexpr int kSplitCost = 3;

class Workload {
 public:
  /// `requests` are sorted by `key_tiles`, descending.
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
    // The first block of a wave gets its longest output tile, so it is always the busiest.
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

  /// The stream-K split: where the range of `block` starts, and that of the block before it ends.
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

  /// How many data-parallel output tiles of request `r` go to the first `blocks` blocks.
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

/// The range of an output tile's key tiles that one block computes.
struct WorkItem {
  int output_tile = 0;
  int first_key_tile = 0;
  int key_tiles = 0;  ///< 0 when the block has nothing left
  int rotation = 0;   ///< the mainloop starts this far into the range, and wraps around
  /// The blocks that contribute to the output tile. Equal unless stream-K has split it.
  int first_block = 0;
  int last_block = 0;

  [[nodiscard]] constexpr int key_tile(int step) const {
    return first_key_tile + (rotation + step) % key_tiles;
  }
};

/// Where `block` stores its partial result for the output tile whose first contributor is
/// `first_block`. Each block has two entries: for a tile that it continues, and for one that it
/// begins.
constexpr int partial_index(int block, int first_block) {
  return 2 * block + (block == first_block ? 1 : 0);
}

/// Yields one block's work items: the data-parallel ones, then its stream-K range. `splits` has an
/// entry for each block and one more.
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

    // Softmax takes keys in any order, so choose the order in which blocks share them in L2: n
    // steps into the stream-K phase, a block should be near key tile n. Ranges are therefore
    // mirrored, so that a block's first work item has an output tile's first keys and its last has
    // the last keys. Any work item but such a last one is rotated by the steps that the block has
    // done so far.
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
