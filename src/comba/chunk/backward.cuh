// The backward pass: two recurrences side by side, then the gradients of all chunks in parallel.
// A large call does so for one slab of heads after the other, which share Y and the chunk states.
#pragma once

#include <algorithm>
#include <cstdint>

#include "comba/chunk/backward_passes.cuh"
#include "comba/chunk/gradients.cuh"
#include "comba/chunk/reduce.cuh"
#include "comba/chunk/splits.h"
#include "common/alignment.h"
#include "common/views.h"

namespace longwave::comba {

inline ChunkStates allocate_chunk_states(const CombaBackwardArgs& args, std::int64_t keys,
                                         std::int64_t columns, const StateCarry& carry,
                                         GpuCall& call) {
  ChunkStates states{.carry = carry,
                     .groups = {Sequences(args.v, args.cu_seqlens), kChunk * carry.chunks()},
                     .places = static_cast<int>(args.k.shape[2]) * carry.stored(),
                     .column_groups = static_cast<int>(ceil_div(columns, 8)),
                     .key_groups = static_cast<int>(ceil_div(keys, 8))};
  states.matrices =
      call.allocate<ChunkStates::CoreMatrix>(states.offset(states.groups.numbers(), 0, 0));
  return states;
}

/// The segments of the recompute pass.
inline SegmentStates make_segments(const CombaBackwardArgs& args, const Problem& problem,
                                   const Plan& plan, GpuCall& call) {
  const Sequences sequences(args.v, args.cu_seqlens);
  SegmentStates states(segments_of(sequences, plan), args.k, args.v,
                       States::of(args.initial_state));
  states.transition_columns = problem.key_dim;
  states.at_splits = allocate_at_splits(states, problem.key_dim, call);
  if (sequences.packed()) {
    schedule_varlen(states, {}, problem, plan, -1, call);
  }
  return states;
}

/// Fills both kinds of chunk states, Y, and d_v with applied * Z. Both recurrences are bound by
/// memory in narrow blocks too, and have no wide ones.
template <class Kernels>
void launch_recurrences(const CombaBackwardArgs& args, const Problem& problem, const Plan& plan,
                        const SegmentStates& states, const Recurrences& stored, GpuCall& call) {
  SegmentStates d_states = states;
  d_states.initial = States::of(args.d_final_state);
  d_states.transition_columns = 0;
  d_states.at_splits = allocate_at_splits(states, 0, call);
  const ChunkParams params = make_params(args, states, {});
  const PassTensors tensors{args.q, args.k, args.p, args.v, stored.y};
  Kernels recompute({params, stored.states}, tensors, problem, plan, call);
  Kernels reverse({make_params(args, d_states, States::of(args.d_initial_state)), stored.d_states},
                  {args.q, args.k, args.p, args.d_o, args.d_v}, problem, plan, call);
  const auto run_both = [&](Part part) {
    reverse.set_part(part);
    reverse.template run<ReversePass, false>(false);
    if constexpr (Kernels::kHasWidePairs) {
      if (part == Part::kSummaries && plan.wide_summaries) {
        sm90::launch_later_summaries(params, tensors, problem, plan, call);
        part = Part::kFirstResults;
      }
    }
    recompute.set_part(part);
    recompute.template run<RecomputePass, false>(true);
  };

  recompute.template prepare<RecomputePass>(false);
  reverse.template prepare<ReversePass>(true);
  if (states.segments.splits() > 0) {
    run_both(Part::kSummaries);
    launch_scan(states, call);
    launch_reverse_scan(states, d_states.at_splits, call);
  }
  run_both(Part::kOtherResults);
}

/// Where a gradient of keys is written: with grouped heads, a partial result for each value head.
inline MutableTensorView key_parts(const MutableTensorView& gradient, std::int64_t heads,
                                   GpuCall& call) {
  MutableTensorView parts = gradient;
  parts.shape[2] = heads;
  return heads > gradient.shape[2] ? call.allocate_like(parts) : gradient;
}

/// The same for d_g, which has a partial result for each slice of the keys.
inline MutableTensorView gate_parts(const MutableTensorView& d_g, int slices, GpuCall& call) {
  MutableTensorView parts = d_g;
  parts.dtype = DType::kFloat32;
  parts.shape[2] *= slices;
  return slices > 1 ? call.allocate_like(parts) : d_g;
}

/// The general kernel, and the sums of its partial results. `unit` are the recurrences' arguments.
template <class Arch, class T, int KeyDim>
void launch_gradients(const CombaBackwardArgs& args, const CombaBackwardArgs& unit,
                      const Recurrences& stored, GpuCall& call) {
  constexpr int kKeys = std::min(KeyDim, kWidestKeySlice<Arch>);
  const auto [batch, length, heads, value_dim, unused] = args.v.shape;
  const int slices = static_cast<int>(ceil_div(args.k.shape[3], kKeys));
  const MutableTensorView d_p = args.d_p.value_or(MutableTensorView{});
  const GradientParams params{
      .keys = {Strided(unit.q), Strided(unit.k), Strided(unit.p.value_or(unit.k))},
      .raw_keys = {Strided(args.q), Strided(args.k), Strided(args.p.value_or(args.k))},
      .values = {Strided(args.d_o), Strided(stored.y), Strided(args.d_v)},
      .d_keys = {MutableStrided(key_parts(args.d_q, heads, call)),
                 MutableStrided(key_parts(args.d_k, heads, call)),
                 MutableStrided(args.p ? key_parts(d_p, heads, call) : d_p)},
      .g = FloatTensor(args.g),
      .beta = FloatTensor(args.beta),
      .d_g = MutableFloatTensor(gate_parts(args.d_g, slices, call)),
      .d_beta = MutableFloatTensor(args.d_beta),
      .states = stored.states,
      .d_states = stored.d_states,
      .heads = static_cast<int>(heads),
      .heads_per_key = static_cast<int>(heads / args.k.shape[2]),
      .key_dim = static_cast<int>(args.k.shape[3]),
      .value_dim = static_cast<int>(value_dim),
      .slices = slices,
      .scale = args.scale.value(),
      .has_p = args.p.has_value(),
      .before_decay = args.read == CombaRead::kBeforeDecay,
      .l2norm = args.l2norm};
  call.launch(chunk_gradients<Arch, T, kKeys>,
              {.grid = static_cast<unsigned>(params.chunks().numbers()) * params.heads * slices,
               .threads = kGradientThreads,
               .shared_bytes = sizeof(GradientShared<Arch, T, kKeys>)},
              params);

  const ReduceParams reduce{
      params,
      {MutableStrided(args.d_q), MutableStrided(args.d_k), MutableStrided(d_p)},
      MutableStrided(args.d_v),
      MutableFloatTensor(args.d_g),
      static_cast<int>(batch),
      static_cast<int>(length)};
  const auto blocks = [](std::int64_t threads) {
    return static_cast<unsigned>(ceil_div(threads, kReduceThreads));
  };
  call.launch(reduce_gate_gradients<Arch, T>,
              {.grid = blocks(batch * length * heads), .threads = kReduceThreads}, reduce);
  if (params.heads_per_key > 1 || (args.l2norm && slices > 1)) {
    call.launch(
        reduce_key_gradients<Arch, T>,
        {.grid = dim3(blocks(batch * length * args.k.shape[2] * kWarpThreads), args.p ? 3 : 2),
         .threads = kReduceThreads},
        reduce);
  }
}

/// The call for `count` key heads from `first` on, and their value heads.
inline CombaBackwardArgs slab_of(CombaBackwardArgs args, std::int64_t first, std::int64_t count) {
  const std::int64_t group = args.v.shape[2] / args.k.shape[2];
  narrow_all(2, first, count, args.q, args.k, args.p, args.d_q, args.d_k, args.d_p);
  narrow_all(2, first * group, count * group, args.v, args.beta, args.g, args.d_o, args.d_v,
             args.d_beta, args.d_g);
  narrow_all(1, first * group, count * group, args.initial_state, args.d_final_state,
             args.d_initial_state);
  return args;
}

/// `Launcher` is that of the architecture's launch.cuh.
template <class Arch, template <class, int, class> class Launcher>
void launch_backward(const CombaBackwardArgs& all, GpuCall& call) {
  with_row_type(all.k, [&]<class T, int KeyDim> {
    using Kernels = Launcher<T, KeyDim, BackwardPassTraits::Params>;
    const std::int64_t key_heads = all.k.shape[2];
    const std::int64_t step = backward_key_heads(problem_of<Kernels>(all, KeyDim, call), key_heads);
    const CombaBackwardArgs first = slab_of(all, 0, step);
    constexpr bool kHopper = kIsSm90<Arch> && sm90::kHasGradientKernel<T, KeyDim>;
    const std::int64_t keys = kIsSm90<Arch> ? KeyDim : all.k.shape[3];
    const std::int64_t columns =
        kHopper ? round_up<std::int64_t>(all.v.shape[3], 64) : all.v.shape[3];
    Problem problem = problem_of<Kernels>(first, KeyDim, call);
    problem.is_backward = true;
    const StateCarry none{static_cast<int>(all.v.shape[2] / key_heads)};
    const int packed = all.cu_seqlens ? Sequences(all.v, all.cu_seqlens).count : 0;
    const StateCarry carry =
        kHopper ? choose_state_carry(problem, none.heads_per_key, packed) : none;
    const Recurrences stored{call.allocate_like(first.v),
                             allocate_chunk_states(first, keys, columns, carry, call),
                             allocate_chunk_states(first, keys, columns, none, call)};
    const Plan plan = make_plan(problem, false);
    for (std::int64_t head = 0; head < key_heads; head += step) {
      const CombaBackwardArgs args = slab_of(all, head, step);
      const SegmentStates states = make_segments(args, problem, plan, call);
      const CombaBackwardArgs unit = with_l2norm_applied<T>(args, call);
      launch_recurrences<Kernels>(unit, problem, plan, states, stored, call);
      if constexpr (kHopper) {
        sm90::launch_gradients(args, stored, call);
      } else {
        launch_gradients<Arch, T, KeyDim>(args, unit, stored, call);
      }
    }
  });
}

}  // namespace longwave::comba
