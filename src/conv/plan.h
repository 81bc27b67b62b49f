// How the convolution's tokens are spread over threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/sequences.h"
#include "common/strided.h"
#include "longwave/short_conv.h"

namespace longwave::conv {

/// The earlier inputs that a token can see.
inline constexpr int kHalo = kShortConvMaxWidth - 1;

/// Up to so many tokens of a call with a state, the step kernel computes them all.
inline constexpr int kStepTokens = 8;

/// The length of a backward tile, at which the blocks fill whole waves of `wave` blocks. A long
/// tile spreads the cost of its halo and of its block's sums, but uneven sequences then leave long
/// tails.
constexpr int backward_tile_tokens(std::int64_t tokens, int channel_blocks, int block_tiles,
                                   int wave) {
  constexpr int kShortest = 16;
  constexpr int kUsual = 128;
  const std::int64_t waves =
      ceil_div(tokens * channel_blocks, std::int64_t{block_tiles} * wave * kUsual);
  const std::int64_t tiles = std::max<std::int64_t>(waves * wave / channel_blocks, 1) * block_tiles;
  return static_cast<int>(std::clamp<std::int64_t>(ceil_div(tokens, tiles), kShortest, 2 * kUsual));
}

/// Adjacent tokens of one sequence.
struct TokenTile {
  int sequence;  ///< `Sequences::count` for the tail past `cu_seqlens`
  Span span;     ///< may be empty
  int before;    ///< the sequence's tokens ahead of the tile
  int rest;      ///< its tokens from the tile's first on; 0 in the tail, which is never read
};

/// Divides each sequence into tiles. In a varlen batch, sequence s has the tiles from number
/// `cu_seqlens[s] / tile_tokens + s` on. That leaves gaps, but needs no prefix sum of the counts.
struct TokenTiles {
  Sequences sequences;
  int tile_tokens;

  [[nodiscard]] constexpr std::int64_t count() const {
    return sequences.packed()
               ? std::int64_t{sequences.tokens} / tile_tokens + sequences.count + 1
               : std::int64_t{sequences.count} * ceil_div(sequences.tokens, tile_tokens);
  }

  /// Inside the tensor, whatever `cu_seqlens` holds.
  constexpr TokenTile operator[](unsigned index) const {
    int sequence = 0;
    std::int64_t number = 0;
    if (sequences.packed()) {
      for (int high = sequences.count + 1; high - sequence > 1;) {
        const int middle = sequence + (high - sequence) / 2;
        (first_tile(middle) <= index ? sequence : high) = middle;
      }
      number = std::max<std::int64_t>(index - first_tile(sequence), 0);
    } else {
      const unsigned per_row = ceil_div(sequences.tokens, tile_tokens);
      sequence = static_cast<int>(index / per_row);
      number = index % per_row;
    }
    const bool is_tail = sequence == sequences.count;
    const Span whole = is_tail ? sequences.tail() : sequences[sequence];
    const int before = static_cast<int>(std::min<std::int64_t>(number * tile_tokens, whole.length));
    const int rest = whole.length - before;
    return {.sequence = sequence,
            .span = {whole.batch, whole.first + before, std::min(rest, tile_tokens)},
            .before = is_tail ? 0 : before,
            .rest = is_tail ? 0 : rest};
  }

 private:
  [[nodiscard]] constexpr std::int64_t first_tile(int sequence) const {
    const auto token = std::clamp<std::int64_t>(sequences.bounds[sequence], 0, sequences.tokens);
    return static_cast<int>(token) / tile_tokens + std::int64_t{sequence};
  }
};

}  // namespace longwave::conv
