#include <optional>

#include "based/portable/launch.h"
#include "based/portable/scan.cuh"
#include "based/portable/tokenwise.cuh"
#include "runtime/gpu_call.h"

namespace longwave::based {
namespace {

static_assert(kLargestScanKeyDim == kKeyDim);

/// Keeps the summaries under 16 MiB a direction, at any length.
constexpr int kMostSummaries = (15 << 20) / sizeof(ParkedMoments);

template <class Void>
BasicStrided<Void> strided(const std::optional<BasicTensorView<Void>>& view) {
  return BasicStrided<Void>(view.value_or(BasicTensorView<Void>{}));
}

/// All that the two passes have in common.
template <class Args>
Params plan(const Args& args, const Passes& passes, GpuCall& call) {
  const auto [batch, length, heads, value_dim, unused] = args.v.shape;
  const std::int64_t slices = ceil_div(value_dim, kSlice);
  const Groups groups{
      Sequences(args.v, args.cu_seqlens),
      choose_group_tokens(batch * heads * slices, length, passes, call.device().multiprocessors,
                          kMostSummaries * passes.summaries)};
  Params params{};
  params.directions[0] = {Strided(args.k), Strided(args.v), strided(args.initial_state), {}};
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
template <class T>
void launch_prefixes(const Params& params, bool overlaps_previous, GpuCall& call) {
  const Groups& groups = params.groups;
  if (groups.summaries() > 0) {
    // Dense sequences' last groups have the last numbers.
    const int numbers = groups.sequences.packed() ? groups.numbers() : groups.summaries();
    call.launch(summarise<T>,
                {.grid = dim3(numbers * params.scans(), params.direction_count),
                 .threads = kSummaryThreads,
                 .shared_bytes = sizeof(SummaryShared<T>),
                 .overlaps_previous = overlaps_previous},
                params);
  }
  if (groups.need_scan()) {
    const int scans = groups.sequences.count * params.direction_count * params.scans();
    call.launch(scan,
                {.grid = dim3(scans * kScanBlocksPerSummary),
                 .threads = kScanThreads,
                 .overlaps_previous = true},
                params);
  }
}

}  // namespace

void launch_scan(const BasedArgs& args, GpuCall& call) {
  Params params = plan(args, {.summaries = 1, .replays = 1}, call);
  params.directions[0].last_state = strided(args.final_state);
  params.values_out = MutableStrided(args.o);
  params.denominators = strided(args.denominators);
  params.use_norm = args.use_norm;
  with_element_type(args.v.dtype, [&]<class T> {
    launch_prefixes<T>(params, false, call);
    call.launch(replay<T>,
                {.grid = dim3(params.groups.numbers() * params.scans()),
                 .threads = kReplayThreads,
                 .shared_bytes = sizeof(ReplayShared<T, Job::kOutput>),
                 .overlaps_previous = params.groups.summaries() > 0},
                params);
  });
}

void launch_scan(const BasedBackwardArgs& args, GpuCall& call) {
  Params params = plan(args, {.summaries = 2, .replays = kGradientJobs}, call);
  params.directions[1] = {Strided(args.q), Strided(args.d_o), strided(args.d_final_state),
                          strided(args.d_initial_state)};
  params.values_out = MutableStrided(args.d_v);
  params.keys_out[0] = MutableStrided(args.d_q);
  params.keys_out[1] = MutableStrided(args.d_k);
  params.use_norm = args.denominators.has_value();
  params.token_factors = call.allocate<float>(2 * params.token_heads());
  if (params.slices > 1) {
    params.key_partials =
        call.allocate<float>(2 * params.token_heads() * params.slices * params.partial_width());
  }
  const auto tokenwise_blocks =
      static_cast<unsigned>(ceil_div(params.token_heads() * kTokenLanes, kTokenwiseThreads));
  with_element_type(args.v.dtype, [&]<class T> {
    call.launch(find_token_factors<T>, {.grid = tokenwise_blocks, .threads = kTokenwiseThreads},
                ForwardResults{params, Strided(args.o), strided(args.denominators)});
    launch_prefixes<T>(params, true, call);
    call.launch(replay_gradients<T>,
                {.grid = dim3(params.groups.numbers() * params.scans(), kGradientJobs),
                 .threads = kReplayThreads,
                 .shared_bytes = sizeof(ReplayShared<T, Job::kKeyGradient>),
                 .overlaps_previous = true},
                params);
    if (params.slices > 1) {
      call.launch(sum_key_partials<T>,
                  {.grid = dim3(tokenwise_blocks, 2),
                   .threads = kTokenwiseThreads,
                   .overlaps_previous = true},
                  params);
    }
  });
}

}  // namespace longwave::based
