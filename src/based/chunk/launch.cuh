// The host side of the chunk kernels: parameters, workspace and launches.
#pragma once

#include <algorithm>
#include <optional>

#include "based/chunk/elementwise.cuh"
#include "based/chunk/kernel.cuh"
#include "based/chunk/partial_states.cuh"
#include "based/chunk/prefix.cuh"
#include "based/kernels.h"
#include "based/workspace.h"
#include "common/alignment.h"
#include "runtime/gpu_call.h"

namespace longwave::based {

inline constexpr std::int64_t kSpareBytes = 4096;  ///< for alignment

template <class Void>
BasicStrided<Void> strided(const std::optional<BasicTensorView<Void>>& view) {
  return BasicStrided<Void>(view.value_or(BasicTensorView<Void>{}));
}

inline MutableStrided last_column(const std::optional<MutableTensorView>& states) {
  MutableStrided column = strided(states);
  if (states) {
    column.data = column.at<float>(0) + states->shape[3] - 1;
  }
  return column;
}

/// Calls `function.operator()<Traits>()`.
template <class Arch, class Function>
void with_traits(const TensorView& k, Function function) {
  with_element_type(k.dtype, [&]<class T> {
    if (k.shape[3] <= kFrag) {
      function.template operator()<Traits<Arch, T, kFrag>>();
    } else {
      function.template operator()<Traits<Arch, T, 2 * kFrag>>();
    }
  });
}

/// The parameters that forward and backward share.
template <class Args>
Params make_params(const Args& args) {
  const auto [batch, length, heads, value_dim, unused] = args.v.shape;
  Params params{};
  params.directions[0].keys = Strided(args.k);
  params.directions[0].values = Strided(args.v);
  params.directions[1].keys = Strided(args.q);
  params.initial_states[0] = strided(args.initial_state);
  params.groups.sequences = Sequences(args.v, args.cu_seqlens);
  params.batch = static_cast<int>(batch);
  params.heads = static_cast<int>(heads);
  params.key_dim = static_cast<int>(args.k.shape[3]);
  params.value_dim = static_cast<int>(value_dim);
  params.slices = ceil_div(params.value_dim, slice_width(params.key_dim));
  params.by_slices = Divisor(params.slices);
  params.by_heads = Divisor(params.heads);
  params.state_kinds = 1;
  params.scale = args.scale.value();
  return params;
}

/// Returns their number. The longest come first.
inline int set_result_jobs(Params& params, bool splits_jobs) {
  int count = 0;
  params.jobs[count++] = {kOfQueries, !splits_jobs, true};
  params.jobs[count++] = {kOfKeys, false, true};
  if (splits_jobs) {
    params.jobs[count++] = {kOfQueries, true, false};
  }
  if (params.state_kinds > kGradient) {
    params.jobs[count++] = {kGradient, false, false};
  }
  return count;
}

/// Returns the blocks of one job, where a dense sequence has `groups` of them for each head slice.
inline unsigned number_blocks(Params& params, int groups) {
  const Sequences& sequences = params.groups.sequences;
  params.by_groups = Divisor(sequences.packed() ? 1 : groups);
  return (sequences.packed() ? params.groups.numbers() : groups * sequences.count) *
         params.head_slices();
}

/// Queues the kernels that leave each group's prefix state in the workspace.
template <class C>
void launch_prefix_states(Params& params, GpuCall& call) {
  const ScanGroups& groups = params.groups;
  const bool is_forward = params.state_kinds == 1;
  const int scans = params.head_slices() * params.state_kinds;
  params.partial_states =
      call.allocate<PartialState<C>>(std::size_t{1} * groups.partial_states() * scans);
  // In a short group a second warpgroup would not earn the time to add its sum.
  const int warpgroups = is_forward && groups.tokens >= 4 * kChunk ? kPartialStateWarpgroups<C> : 1;
  // A last group needs no partial state.
  const unsigned blocks = number_blocks(params, params.most_groups - 1);
  call.launch(partial_states<C>,
              {.grid = dim3(blocks, params.state_kinds),
               .threads = warpgroups * kWarpgroupThreads,
               .shared_bytes = warpgroups * sizeof(PartialStateStorage<C>),
               .pdl = !is_forward},
              params);
  if (groups.need_scan()) {
    constexpr int kQuads = PartialState<C>::kQuads;
    call.launch(prefix_scan<typename C::Arch, kQuads>,
                {.grid = dim3(groups.sequences.count * scans, ceil_div(kQuads, kScanThreads)),
                 .threads = kScanThreads,
                 .pdl = true},
                params);
  }
}

/// Plans the groups, and launches the main kernel with all that it needs for its prefix states.
/// `workspace` is the most bytes that the whole call may take.
template <class C, bool IsForward>
void launch_passes(void (*kernel)(Params), Params params, std::int64_t workspace, GpuCall& call) {
  using Arch = typename C::Arch;
  const Sequences& sequences = params.groups.sequences;
  const std::int64_t room =
      workspace - static_cast<std::int64_t>(call.workspace_bytes()) - kSpareBytes;
  LaunchShape shape{.threads = kMainThreads,
                    .shared_bytes = sizeof(SharedStorage<C, IsForward>),
                    .pdl = !IsForward};
  Problem problem{.head_slices = std::int64_t{params.batch} * params.head_slices(),
                  .length = sequences.tokens,
                  .key_dim = C::kKeyDim,
                  .state_kinds = params.state_kinds,
                  .most_partial_states =
                      std::max<std::int64_t>(room, 0) / std::int64_t{sizeof(PartialState<C>)},
                  .multiprocessors = call.device().multiprocessors};
  if (kIsSm90<Arch> && !sequences.packed()) {
    problem.resident_clusters = call.resident_clusters(kernel, shape);
  }
  const Plan plan = choose_plan(problem);
  params.groups.tokens = plan.group_tokens;
  params.most_groups = params.groups.count(sequences.tokens);
  params.in_clusters = plan.in_clusters;
  if (plan.in_clusters) {
    shape.cluster_size = params.most_groups;
  } else if (params.groups.partial_states() > 0) {
    launch_prefix_states<C>(params, call);
    shape.pdl = true;
  }
  shape.grid = dim3(number_blocks(params, params.most_groups),
                    IsForward ? 1 : set_result_jobs(params, plan.splits_jobs));
  call.launch(kernel, shape, params);
}

/// Of `call` so far, and of the chunk kernels for `directions` of time.
template <class Args>
std::int64_t allowed_workspace(const Args& args, int directions, const GpuCall& call) {
  const std::int64_t packed = args.cu_seqlens ? args.cu_seqlens->shape[0] - 1 : 0;
  return static_cast<std::int64_t>(call.workspace_bytes()) +
         directions * workspace_limit(args.k, args.v, packed);
}

template <class Arch>
void launch_chunk(const BasedArgs& args, GpuCall& call) {
  Params params = make_params(args);
  params.final_state = strided(args.final_state);
  params.final_totals = last_column(args.final_state);
  params.values_out = MutableStrided(args.o);
  params.denominators = strided(args.denominators);
  params.use_norm = args.use_norm;
  with_traits<Arch>(args.k, [&]<class C> {
    launch_passes<C, true>(chunk_forward<C>, params, allowed_workspace(args, 1, call), call);
  });
}

template <class Arch>
void launch_chunk(const BasedBackwardArgs& args, GpuCall& call) {
  const std::int64_t workspace = allowed_workspace(args, 2, call);
  const int device = args.v.device;
  Params params = make_params(args);
  const Sequences& sequences = params.groups.sequences;
  const int rows = state_rows(params.key_dim);
  params.directions[1].values = Strided(args.d_o);
  params.values_out = MutableStrided(args.d_v);
  params.use_norm = args.denominators.has_value();
  params.weights = MutableStrided(allocate_factors(DType::kFloat32, args.v, params.heads, call));
  params.offsets =
      MutableStrided(allocate_factors(DType::kFloat32, args.v, params.head_slices(), call));
  for (const int i : {0, 1}) {
    params.directions[i].key_gradient = MutableStrided(i == 0 ? args.d_q : args.d_k);
    params.directions[i].partial_key_gradients = MutableStrided(
        allocate_dense(args.k.dtype,
                       {params.batch, sequences.tokens, params.head_slices() - params.heads,
                        round_up(params.key_dim, 2)},
                       device, call));
  }
  if (args.d_final_state) {
    const MutableTensorView first_rows = allocate_dense(
        DType::kFloat32, {sequences.count, params.heads, 1 + params.key_dim, params.value_dim + 1},
        device, call);
    launch_centre_gradient(args.k, sequences, *args.d_final_state, first_rows, call);
    params.initial_states[1] = Strided(*args.d_final_state);
    params.centred_first_rows = Strided(first_rows);
  }
  params.state_kinds = args.d_initial_state ? kStateKinds : kGradient;
  params.final_state = strided(args.d_initial_state);
  const bool totals_are_partial = args.d_initial_state && params.slices > 1;
  params.final_totals =
      totals_are_partial
          ? MutableStrided(allocate_dense(
                DType::kFloat32, {sequences.count, params.head_slices(), rows}, device, call))
          : last_column(args.d_initial_state);

  const unsigned token_blocks = TokenBlock::count(params);
  with_traits<Arch>(args.k, [&]<class C> {
    call.launch(backward_preprocess<C>,
                {.grid = token_blocks, .threads = kTokenwiseThreads, .pdl = true},
                ForwardResults{params, Strided(args.o), strided(args.denominators)});
    launch_passes<C, false>(chunk_backward<C>, params, workspace, call);
    if (params.slices > 1) {
      call.launch(reduce_key_gradients<C>,
                  {.grid = dim3(token_blocks, 2), .threads = kTokenwiseThreads, .pdl = true},
                  params);
    }
  });
  if (totals_are_partial) {
    call.launch(
        reduce_total_gradients<Arch>,
        {.grid = dim3(sequences.count, params.heads), .threads = rows},
        TotalGradients{params.final_totals, last_column(args.d_initial_state), params.slices});
  }
}

}  // namespace longwave::based
