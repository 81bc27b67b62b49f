// Comba on Hopper: a block takes 64 or 128 value columns of one head through a segment's chunks.
//
// With G the running sum of g in a chunk of 64 tokens, d_i = exp(G_i) and E_ij = exp(G_i - G_j):
//
//     T  = (I + strictly_lower(diag(beta) (P K^T * E)))^-1 diag(beta)    A = scale lower(Q K^T * E)
//     U  = T (V - diag(d) P S)
//     O  = scale diag(d) Q S + A U
//     S' = d_last S + K^T diag(exp(G_last - G)) U
//
// With `before_decay`, the two terms in P use G_(i-1) in the place of G_i.
//
// Roles      move.cuh   One thread loads Q, K and P; one loads V and stores O; two warps take turns
//                       at summing gates.
//            mix.cuh    Up to three warpgroups take turns at T and A, which do not need the state.
//                       At K = 256 they do so in a pass of their own, and a thread loads the
//                       result.
//            recur.cuh  One or two warpgroups hold S^T in registers, and do the rest transposed,
//                       so that every product, rounded, is the next one's left operand.
// Shared     Two to five stages of Q, K and P (48 KB at K = 128); up to three of T and A (16 KB),
//            and of V (8 KB a recurring warpgroup), which O overwrites.
// Barriers   keys:    filled by TMA and a gate warp; drained by the recurring warps.
//            mixers:  filled by a mixing warpgroup; drained by the recurring warps.
//            values:  filled by TMA; drained by the recurring warps once O stands there.
//
// The roles' loops together must stay under the 32 KB of the instruction cache, which is why the
// mixing warps share one branch-free path although their rows differ in length.
#pragma once

#include "comba/sm90/layout.cuh"
#include "comba/sm90/mix.cuh"
#include "comba/sm90/move.cuh"
#include "comba/sm90/recur.cuh"

namespace longwave::comba::sm90 {

template <class C>
__device__ Work find_work(const Params& params) {
  const Timeline& timeline = params.timeline;
  const Segments& segments = timeline.segments;
  const int block = static_cast<int>(blockIdx.x);
  const int slice = block % params.slices;
  const int index = block / params.slices / timeline.heads;
  Work work{.segment = C::kPass == Pass::kSummarise ? segments.before(index) : segments[index],
            .cut = index,
            .head = block / params.slices % timeline.heads,
            .first_column = slice * C::kColumns - (C::kOutputs ? 0 : timeline.transition_columns)};
  if constexpr (C::kPass == Pass::kPremix) {
    // Chunks do not depend on each other, so here the blocks of a head share out its tokens.
    Span& span = work.segment.span;
    const int share = ceil_div(static_cast<int>(work.chunks()), params.slices) * kChunk;
    const int skipped = min(slice * share, span.length);
    work.premixed = params.premixed + segments.first_chunk(work.segment) + skipped / kChunk;
    span = {span.batch, span.first + skipped, min(share, span.length - skipped)};
  } else {
    work.premixed = params.premixed + segments.first_chunk(work.segment);
  }
  work.premixed += work.head * segments.most_chunks();
  return work.uniform();
}

template <class C>
__device__ void set_up(Shared<C>& shared, int group, int warp) {
  if (threadIdx.x == 0) {
    constexpr int kConsumers = std::max(C::kRecurring * kWarpgroupThreads, 1);
    shared.keys.init(C::kMixing > 0 ? 1 + kWarpThreads : 1, kConsumers);
    shared.mixers.init(C::kMixing > 0 ? kWarpgroupThreads : 1, kConsumers);
    shared.values.init(1, kConsumers);
  }
  // Right of its diagonal, A is never written again.
  static_assert(C::kWarpgroups >= C::kMixerStages);
  for (int j = warp + 1; j < kChunkBlocks && group < C::kMixerStages; ++j) {
    store_block(shared.mixer_slots[group].a, kBlock * warp, kBlock * j, Fragment{});
  }
  fence_for_async_units();
  __syncthreads();
}

template <class C>
__device__ void move(const Params& params, Shared<C>& shared, const Work& work, int warp) {
  if constexpr (C::kMixing > 0) {
    if (warp < kGateWarps) {
      sum_gates(params, shared, work, warp);
      return;
    }
  }
  if (!elect_one()) {
    return;
  }
  if (warp == kGateWarps) {
    load_keys(params, shared, work);
  } else if (warp > kGateWarps && C::kPass == Pass::kPremix) {
    store_premixed(shared, work);
  } else if (warp > kGateWarps) {
    move_values(params, shared, work);
  } else if (C::kMixing == 0 && warp == 0) {
    load_premixed(shared, work);
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    comba_forward(const __grid_constant__ Params params) {
  static_assert(sizeof(Shared<C>) <= kSharedLimit);
  auto& shared = shared_memory<Shared<C>>();
  const int group = warp_index() / kWarpgroupWarps;
  const int warp = warp_index() % kWarpgroupWarps;
  const Work work = find_work<C>(params);
  release_next_kernel();
  set_up(shared, group, warp);
  wait_for_previous_kernel();
  const bool needless =  // the M of a first segment
      !C::kOutputs && work.segment.from_cut < 0 && work.first_column + C::kColumns <= 0;
  if (work.segment.sequence < 0 || needless) {
    return;
  }

  if (group == 0) {
    set_registers<C::kMoveRegisters, C::kLaunchRegisters>();
    move(params, shared, work, warp);
  } else if (group <= C::kMixing) {
    if constexpr (C::kMixing > 0) {
      set_registers<C::kMixRegisters, C::kLaunchRegisters>();
      mix(params, shared, work, group - 1, warp);
    }
  } else if constexpr (C::kRecurring > 0) {
    set_registers<C::kRecurRegisters, C::kLaunchRegisters>();
    recur(params, shared, work, group - 1 - C::kMixing, warp);
  }
}

}  // namespace longwave::comba::sm90
