// The four warps of the producer warpgroup of gradients.cuh.
#pragma once

#include "comba/chunk/sm90/gradient_storage.cuh"
#include "device/channels.cuh"

namespace longwave::comba::sm90 {

/// Publishes the steps of a work item, from step `n` on. A whole warp's work, like the next.
template <class Shared>
__device__ void schedule_item(const GradientParams& params, Shared& shared, unsigned n, int group,
                              const Group& chunk, int key_head, bool has_successor) {
  const StateCarry& carry = params.states.carry;
  const Groups& chunks = params.d_states.groups;
  const int index = chunk.index & (carry.chunks() - 1);
  const int slices = params.item_steps / carry.heads_per_key;
#pragma unroll 1
  for (int i = 0; i < params.item_steps; ++i, ++n) {
    shared.pipe_steps.producer_acquire(n);
    GradientStep& step = shared.steps[shared.pipe_steps.stage(n)];
    const Span tokens = tokens_of(chunks.sequences, chunk);
    const int head = key_head * carry.heads_per_key + carry.head_at(index, i / slices);
    if (lane_index() == 0) {
      step.tokens = tokens;
      step.key_head = key_head;
      step.head = head;
      step.column = i % slices * Shared::kColumns;
      step.chunk = chunks.number_of(chunk.sequence, tokens.first);
      step.group = group;
      step.place = carry.place(index, head);
      step.carries_state = i + 1 == params.item_steps && has_successor;
    }
    LaneGates gates;
    gates.load<BFloat16>(params.g, params.beta, tokens, head);
    gates.store(step.gates, params.before_decay);
    shared.pipe_steps.producer_commit(n);
  }
}

template <class Shared>
__device__ void schedule_steps(const GradientParams& params, Shared& shared) {
  const Groups& groups = params.states.groups;
#pragma unroll 1
  for (unsigned n = 0;;) {
    const unsigned claim =
        __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(params.next_claim, 1) : 0, 0);
    const int group = static_cast<int>(claim / params.key_heads);
    if (group >= groups.numbers()) {
      shared.pipe_steps.producer_acquire(n);
      shared.steps[shared.pipe_steps.stage(n)].tokens.length = 0;
      shared.pipe_steps.producer_commit(n);
      return;
    }
    const auto [sequence, index] = groups[group];
    const int first = index * params.states.carry.chunks();
    const int end = min(first + params.states.carry.chunks(),
                        ceil_div(groups.sequences[sequence].length, kChunk));
#pragma unroll 1
    for (int chunk = first; chunk < end; ++chunk, n += params.item_steps) {
      schedule_item(params, shared, n, group, {sequence, chunk},
                    static_cast<int>(claim % params.key_heads), chunk + 1 < end);
    }
  }
}

/// Waits for the stage of step `n`, and stores the gradients that an epilogue has left in it.
template <class Shared>
__device__ void drain_values(const GradientParams& params, Shared& shared, unsigned n) {
  shared.pipe_values.producer_acquire(n);
  if (n >= Shared::kValueStages && (n + 1 - Shared::kValueStages) % params.item_steps == 0) {
#pragma unroll 1
    for (int role = 0; role < params.key_tiles(); ++role) {
      tma_start_store(shared.tiles_of(n)[role].gradient, params.d_keys[role],
                      shared.gradient_origins[shared.pipe_values.stage(n)]);
    }
    bulk_store_wait();
  }
}

template <class Shared>
__device__ void load_steps_and_store_gradients(const GradientParams& params, Shared& shared) {
#pragma unroll 1
  for (unsigned n = 0;; ++n) {
    drain_values(params, shared, n);
    const GradientStep& step = shared.wait_for_step(n);
    if (step.tokens.length == 0) {
      drain_values(params, shared, n + 1);
      return;
    }
    shared.gradient_origins[shared.pipe_values.stage(n)] = step.origin(params, true);
    auto& tiles = shared.tiles_of(n);
    arrive_and_expect_tx(shared.pipe_values.full(n), kRoles * sizeof(tiles[0].values));
    for (int role = 0; role < kRoles; ++role) {
      tma_load(tiles[role].values, params.values[role], step.origin(params, false),
               shared.pipe_values.full(n));
    }
    MBarrier& full = shared.pipe_states.full(n);
    const auto load = [&](auto& tile, const ChunkStates& all, int group, int place) {
      bulk_load(tile, all.matrices + all.offset(group, place, step.column), full);
    };
    shared.pipe_states.producer_acquire(n);
    arrive_and_expect_tx(full, (step.place < 0 ? 1 : 2) * sizeof(shared.state));
    if (step.place >= 0) {
      load(shared.state, params.states, step.group, step.place);
    }
    load(shared.d_state, params.d_states, step.chunk, step.head);
  }
}

/// The keys have a single stage. They are not prefetched: L2 does not keep them for a whole step.
template <class Shared>
__device__ void load_keys(const GradientParams& params, Shared& shared) {
#pragma unroll 1
  for (unsigned item = 0;; ++item) {
    const GradientStep& step = shared.wait_for_step(item * params.item_steps);
    if (step.tokens.length == 0) {
      return;
    }
    const TileOrigin origin = step.origin(params, true);
    MBarrier& full = shared.pipe_keys.full(item);
    arrive_and_expect_tx(full, params.key_tiles() * sizeof(shared.keys[0]));
    for (int role = 0; role < params.key_tiles(); ++role) {
      tma_load(shared.keys[role], params.keys[role], origin, full);
    }
    shared.pipe_keys.producer_acquire(item + 1);
  }
}

/// A whole warp's work, two tokens a lane.
template <class Shared>
__device__ void store_gate_gradients(const GradientParams& params, Shared& shared) {
  using T = BFloat16;
  float d_g[2] = {};
  float d_beta[2] = {};
#pragma unroll 1
  for (unsigned n = 0; shared.has_step(n); ++n) {
    const GradientStep& step = shared.steps[shared.pipe_steps.stage(n)];
    const GateSums& sums = shared.sums[shared.pipe_sums.stage(n)];
    shared.pipe_sums.consumer_wait(n);
    const float2 part = sums.d_g(params.before_decay);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      d_g[i] = (step.column == 0 ? 0 : d_g[i]) + (i == 0 ? part.x : part.y);
      d_beta[i] = (step.column == 0 ? 0 : d_beta[i]) + sums.d_beta[2 * lane_index() + i];
    }
    shared.pipe_sums.consumer_release(n);
#pragma unroll 1
    for (int i = 0; i < 2 && step.column + Shared::kColumns >= params.value_dim; ++i) {
      if (const int token = 2 * lane_index() + i; token < step.tokens.length) {
        const TokenIndex at{step.tokens.batch, step.tokens.first + token, step.head};
        const float beta = step.gates.beta[token];
        params.d_g.store<T>(at.batch, at.token, at.head, i == 0 ? d_g[0] : d_g[1]);
        params.d_beta.store<T>(
            at.batch, at.token, at.head,
            __fdividef(i == 0 ? d_beta[0] : d_beta[1], split_beta<T>(beta).applied));
        apply_deferred_beta(params.d_v.at<T>(at.batch, at.token, at.head), params.value_dim, beta);
      }
    }
    shared.pipe_steps.consumer_release(n);
  }
}

}  // namespace longwave::comba::sm90
