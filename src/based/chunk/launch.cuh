// The host side of the chunk kernels: parameters, workspace and launches.
#pragma once

#include <optional>

#include "based/chunk/elementwise.cuh"
#include "based/chunk/kernel.cuh"
#include "based/chunk/prefix.cuh"
#include "based/kernels.h"
#include "common/alignment.h"
#include "runtime/gpu_call.h"

namespace longwave::based {

static_assert(kLargestScanKeyDim == kKeyDim);

inline constexpr std::int64_t kSummaryBytes = sizeof(ParkedMoments);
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

/// All that the two passes have in common.
template <class Args>
Params plan(const Args& args, const Passes& passes, std::int64_t other_bytes, GpuCall& call) {
  const auto [batch, length, heads, value_dim, unused] = args.v.shape;
  const std::int64_t slices = ceil_div(value_dim, kSlice);
  const std::int64_t room = passes.summaries * workspace_limit(args.k, args.v) - other_bytes;
  const std::int64_t most_summaries = std::max<std::int64_t>(room - kSpareBytes, 0) / kSummaryBytes;
  const SummedGroups groups{{Sequences(args.v, args.cu_seqlens),
                             choose_group_tokens(batch * heads * slices, length, passes,
                                                 call.device().multiprocessors, most_summaries)}};
  Params params{};
  params.directions[0] = {Strided(args.k), Strided(args.v), strided(args.initial_state), {}, {}};
  params.directions[1].keys = Strided(args.q);
  params.summaries =
      call.allocate<ParkedMoments>(groups.summaries() * heads * slices * passes.summaries);
  params.groups = groups;
  params.batch = static_cast<int>(batch);
  params.heads = static_cast<int>(heads);
  params.key_dim = static_cast<int>(args.k.shape[3]);
  params.value_dim = static_cast<int>(value_dim);
  params.slices = static_cast<int>(slices);
  params.direction_count = passes.summaries;
  params.scale = args.scale.value();
  return params;
}

/// Launches what comes before a replay, if there are groups to sum over.
template <class Arch, class T>
void launch_prefixes(const Params& params, bool pdl, GpuCall& call) {
  const SummedGroups& groups = params.groups;
  if (groups.summaries() > 0) {
    // Dense sequences' last groups have the last numbers, and need no summary. Where they would
    // leave multiprocessors idle, they sum one chunk all the same: that spreads the scan's blocks
    // evenly, so that the replay fits beside each, and its first groups can run ahead.
    const bool holds_places = params.direction_count == 1 && groups.need_scan() &&
                              groups.numbers() * params.scans() <= call.device().multiprocessors;
    const int numbers =
        groups.sequences.packed() || holds_places ? groups.numbers() : groups.summaries();
    call.launch(summarise<Arch, T>,
                {.grid = dim3(numbers * params.scans(), params.direction_count),
                 .threads = kSummaryThreads,
                 .shared_bytes = sizeof(SummaryShared<Arch, T>),
                 .pdl = pdl},
                params);
  }
  if (groups.need_scan()) {
    const int scans = groups.sequences.count * params.direction_count * params.scans();
    call.launch(scan<Arch>,
                {.grid = dim3(scans, ceil_div(kSummaryQuads, kScanQuads)),
                 .threads = kScanThreads,
                 .pdl = true},
                params);
  }
}

template <class Arch>
void launch_scan(const BasedArgs& args, GpuCall& call) {
  Params params = plan(args, {.summaries = 1, .replays = 1}, 0, call);
  params.directions[0].last_state = strided(args.final_state);
  params.directions[0].last_totals = last_column(args.final_state);
  params.values_out = MutableStrided(args.o);
  params.denominators = strided(args.denominators);
  params.use_norm = args.use_norm;
  with_element_type(args.v.dtype, [&]<class T> {
    launch_prefixes<Arch, T>(params, false, call);
    call.launch(replay<Arch, T>,
                {.grid = dim3(params.groups.numbers() * params.scans()),
                 .threads = kReplayThreads,
                 .shared_bytes = sizeof(ReplayShared<Arch, T>),
                 .pdl = params.groups.summaries() > 0},
                params);
  });
}

template <class Arch>
void launch_scan(const BasedBackwardArgs& args, GpuCall& call) {
  PaddedLayout parts(args.q);
  if (const std::int64_t slices = ceil_div(args.v.shape[3], kSlice); slices > 1) {
    parts.view.shape[2] *= slices;
    parts = PaddedLayout(parts.view);
  } else {
    parts.bytes = 0;
  }
  Params params = plan(args, {.summaries = 2, .replays = kGradientJobs}, 2 * parts.bytes, call);
  params.directions[1] = {Strided(args.q), Strided(args.d_o), strided(args.d_final_state),
                          strided(args.d_initial_state), last_column(args.d_initial_state)};
  const bool totals_have_parts = args.d_initial_state && params.slices > 1;
  const int sequences = params.groups.sequences.count;
  const int rows = state_rows(params.key_dim);
  if (totals_have_parts) {
    params.directions[1].last_totals = MutableStrided(MutableTensorView::dense(
        call.allocate<float>(std::size_t{1} * sequences * params.scans() * rows), DType::kFloat32,
        args.v.device, {sequences, params.scans(), rows}));
  }
  params.values_out = MutableStrided(args.d_v);
  params.use_norm = args.denominators.has_value();
  params.token_factors = call.allocate<float>((params.slices + 1) * params.token_heads());
  const MutableStrided key_gradients[2] = {MutableStrided(args.d_q), MutableStrided(args.d_k)};
  for (int i = 0; i < 2; ++i) {
    parts.view.data = call.allocate<std::byte>(parts.bytes);
    params.keys_out[i] = params.slices > 1 ? MutableStrided(parts.view) : key_gradients[i];
  }
  const auto tokenwise_blocks =
      static_cast<unsigned>(ceil_div(params.token_heads() * kTokenLanes, kTokenwiseThreads));
  with_element_type(args.v.dtype, [&]<class T> {
    call.launch(find_token_factors<Arch, T>,
                {.grid = tokenwise_blocks, .threads = kTokenwiseThreads},
                ForwardResults{params, Strided(args.o), strided(args.denominators)});
    launch_prefixes<Arch, T>(params, true, call);
    call.launch(replay_gradients<Arch, T>,
                {.grid = dim3(params.groups.numbers() * params.scans(), kGradientJobs),
                 .threads = kReplayThreads,
                 .shared_bytes = sizeof(ReplayShared<Arch, T>),
                 .pdl = true},
                params);
    if (params.slices > 1) {
      call.launch(sum_key_parts<Arch, T>,
                  {.grid = dim3(tokenwise_blocks, 2), .threads = kTokenwiseThreads, .pdl = true},
                  KeyGradients{params, {key_gradients[0], key_gradients[1]}});
    }
  });
  if (totals_have_parts) {
    call.launch(sum_total_parts<Arch>, {.grid = dim3(sequences, params.heads), .threads = rows},
                TotalGradients{params.directions[1].last_totals, last_column(args.d_initial_state),
                               params.slices});
  }
}

}  // namespace longwave::based
