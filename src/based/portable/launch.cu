#include "based/portable/kernels.cuh"
#include "based/portable/launch.h"
#include "runtime/gpu_call.h"

namespace longwave::based {
namespace {

static_assert(kMaxScanKeyDim == kKeyDim);

/// Keeps the workspace under 16 MiB at any length.
constexpr int kMostGroups = (15 << 20) / sizeof(ParkedMoments);

template <class T>
void launch_as(const BasedArgs& args, GpuCall& call) {
  const auto [batch, length, heads, value_dim, unused] = args.v.shape;
  const std::int64_t slices = ceil_div(value_dim, kSlice);
  const auto columns = static_cast<unsigned>(batch * heads * slices);
  const Groups groups = choose_groups(columns, length, call.device().multiprocessors, kMostGroups);
  const unsigned summaries = (groups.count - 1) * columns;
  const Params params{
      .q = Strided(args.q),
      .k = Strided(args.k),
      .v = Strided(args.v),
      .o = MutableStrided(args.o),
      .summaries = call.allocate<ParkedMoments>(summaries),
      .length = static_cast<int>(length),
      .heads = static_cast<int>(heads),
      .key_dim = static_cast<int>(args.k.shape[3]),
      .value_dim = static_cast<int>(value_dim),
      .slices = static_cast<int>(slices),
      .columns = static_cast<int>(columns),
      .groups = groups,
      .scale = args.scale.value(),
      .use_norm = args.use_norm,
  };
  if (groups.count > 1) {
    call.launch(
        summarise<T>,
        {.grid = summaries, .threads = kMomentThreads, .shared_bytes = sizeof(SummaryShared<T>)},
        params);
  }
  if (groups.count > 2) {
    call.launch(scan,
                {.grid = columns * kScanBlocksPerColumn,
                 .threads = kScanThreads,
                 .overlaps_previous = true},
                params);
  }
  call.launch(replay<T>,
              {.grid = summaries + columns,
               .threads = kReplayThreads,
               .shared_bytes = sizeof(ReplayShared<T>),
               .overlaps_previous = groups.count > 1},
              params);
}

}  // namespace

void launch_scan(const BasedArgs& args, GpuCall& call) {
  with_element_type(args.v.dtype, [&]<class T> { launch_as<T>(args, call); });
}

}  // namespace longwave::based
