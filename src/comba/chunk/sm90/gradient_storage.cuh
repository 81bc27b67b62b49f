// Parameters and shared memory of the kernel in gradients.cuh.
#pragma once

#include "comba/chunk/gradient_tiles.cuh"
#include "device/sm90/tma.cuh"

namespace longwave::comba::sm90 {

struct GradientParams {
  /// Varlen maps if the sequences are packed. The values are dO, Y and applied * Z.
  CUtensorMap keys[kRoles], values[kRoles], d_keys[kRoles];
  FloatTensor g, beta;
  MutableFloatTensor d_g, d_beta;
  MutableStrided d_v;
  ChunkStates states, d_states;  ///< padded to whole tiles
  unsigned* next_claim;          ///< zero at the launch
  int key_heads;
  int value_dim;
  int item_steps;
  float scale;
  bool has_p;
  bool before_decay;
  bool l2norm;

  /// Without p, there is no tile of it to load or store.
  [[nodiscard]] __device__ int key_tiles() const { return has_p ? kRoles : kDp; }
};

struct GradientStep {
  Gates gates;
  Span tokens;         ///< empty after the last work item
  int chunk;           ///< its number among all
  int group;           ///< that of its group
  int place;           ///< of S; negative if the step before has left it in shared memory
  bool carries_state;  ///< to the next step
  int key_head;
  int head;
  int column;

  [[nodiscard]] __device__ TileOrigin origin(const GradientParams& params, bool of_keys) const {
    return tile_origin(params.states.groups.sequences, tokens, of_keys ? key_head : head,
                       of_keys ? 0 : column);
  }
};

template <int Keys, int Columns>
struct GradientStorage {
  using T = BFloat16;
  using ScoreTile = Tile<T, kChunk, kChunk>;
  static constexpr int kKeys = Keys;
  static constexpr int kColumns = Columns;
  static constexpr int kSteps = 4;
  static constexpr int kValueStages = 2;

  Tile<T, kChunk, Keys> keys[kRoles];
  union {
    Tile<T, kChunk, Columns> values;
    ScoreTile weights;  ///< F or H
    Tile<T, kChunk, Keys> gradient;
  } tiles[kValueStages][kRoles];
  CoreTile<T, Columns, Keys> state, d_state;
  GradientStep steps[kSteps];
  TileOrigin gradient_origins[kValueStages];
  GateSums sums[2];
  float key_gains[kChunk];  ///< beta times the key's reciprocal norm

  Pipeline<kSteps> pipe_steps;
  Pipeline<1> pipe_states;
  Pipeline<kValueStages> pipe_values;
  Pipeline<1> pipe_keys;
  Pipeline<2> pipe_sums;
  /// A phase for each step. Racecheck cannot follow named barriers here.
  MBarrier key_gains_stored, weights_stored;

  __device__ const GradientStep& wait_for_step(unsigned n) {
    pipe_steps.consumer_wait(n);
    return steps[pipe_steps.stage(n)];
  }
  /// For whole warps.
  __device__ bool has_step(unsigned n) {
    return __shfl_sync(kAllLanes, wait_for_step(n).tokens.length, 0) > 0;
  }
  __device__ auto& tiles_of(unsigned n) { return tiles[pipe_values.stage(n)]; }
};

}  // namespace longwave::comba::sm90
