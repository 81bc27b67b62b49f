#include "comba/plan.h"
#include "comba/sm90/kernel.cuh"
#include "comba/sm90/launch.h"
#include "runtime/gpu_call.h"
#include "runtime/tensor_map.h"

namespace longwave::comba::sm90 {
namespace {

Plan plan_for(const CombaArgs& args, const Sequences& sequences, int key_dim, int multiprocessors) {
  const auto [batch, length, heads, value_dim, unused] = args.v.shape;
  const Problem problem{batch * heads, ceil_div(length, kChunk), key_dim,
                        static_cast<int>(value_dim), multiprocessors};
  return sequences.packed() ? make_packed_plan(problem, sequences.count) : make_plan(problem);
}

Timeline make_timeline(const CombaArgs& args, const Segments& segments, int transition_columns,
                       GpuCall& call) {
  const std::int64_t heads = args.v.shape[2];
  const std::int64_t key_dim = args.k.shape[3];
  const std::int64_t value_dim = args.v.shape[3];
  const std::int64_t matrix = (transition_columns + value_dim) * key_dim;
  auto* summaries = call.allocate<float>(segments.cuts() * heads * matrix);
  return {
      .segments = segments,
      .initial = States::of(args.initial_state),
      .at_cuts = {{summaries + transition_columns * key_dim, 1, key_dim}, {heads * matrix, matrix}},
      .transition_columns = transition_columns,
      .heads = static_cast<int>(heads),
      .key_dim = static_cast<int>(key_dim),
      .value_dim = static_cast<int>(value_dim)};
}

Params make_params(const CombaArgs& args, const Timeline& timeline, Premixed* premixed) {
  const auto map = args.cu_seqlens ? make_window_map : make_tile_map;
  const auto gates = [](const TensorView& view) -> GateTensor {
    return {Strided(view), view.dtype == DType::kFloat32};
  };
  const float scale = args.scale.value();
  const bool is_usual = scale > 0x1p-20F && scale < 0x1p20F;
  return {.q = map(args.q, kChunk),
          .k = map(args.k, kChunk),
          .p = args.p ? map(*args.p, kChunk) : CUtensorMap{},
          .v = map(args.v, kChunk),
          .o = map(args.o, kChunk),
          .g = gates(args.g),
          .beta = gates(args.beta),
          .timeline = timeline,
          .final = States::of(args.final_state),
          .premixed = premixed,
          .heads_per_key = static_cast<int>(args.v.shape[2] / args.k.shape[2]),
          .slices = 0,
          .positive_scale = is_usual ? scale : 1,
          .odd_scale = is_usual ? 1 : scale,
          .has_p = args.p.has_value(),
          .before_decay = args.read == CombaRead::kBeforeDecay,
          .l2norm = args.l2norm};
}

template <class C>
void launch_with(Params params, GpuCall& call) {
  const Timeline& timeline = params.timeline;
  const Segments& segments = timeline.segments;
  const int heads = (C::kOutputs ? segments.count() : segments.cuts()) * timeline.heads;
  if constexpr (C::kPass == Pass::kPremix) {
    params.slices = std::max(call.device().multiprocessors / heads, 1);
  } else {
    params.slices =
        ceil_div(timeline.value_dim + (C::kOutputs ? 0 : timeline.transition_columns), C::kColumns);
  }
  call.launch(
      comba_forward<C>,
      {.grid = static_cast<unsigned>(heads) * params.slices,
       .threads = C::kThreads,
       .shared_bytes = sizeof(Shared<C>),
       .overlaps_previous = C::kMixing == 0 || (C::kPass == Pass::kOutput && segments.cuts() > 0)},
      params);
}

template <class T, int KeyDim, Pass ThePass>
void launch_pass(const Params& params, bool wide, GpuCall& call) {
  if (wide) {
    launch_with<Traits<T, KeyDim, ThePass, true>>(params, call);
  } else {
    launch_with<Traits<T, KeyDim, ThePass, false>>(params, call);
  }
}

template <class T, int KeyDim>
void launch_as(const CombaArgs& args, GpuCall& call) {
  const Sequences sequences(args.v, args.cu_seqlens);
  const Plan plan = plan_for(args, sequences, KeyDim, call.device().multiprocessors);
  const int spacing = static_cast<int>(plan.segment_chunks) * kChunk;
  const Segments segments{sequences, spacing, ceil_div(sequences.tokens, spacing) - 1};
  const bool needs_scan = segments.cuts_per_row > 1;
  const Timeline timeline = make_timeline(args, segments, needs_scan ? KeyDim : 0, call);
  auto* premixed =
      call.allocate<Premixed>(is_premixed(KeyDim) ? timeline.heads * segments.most_chunks() : 0);
  if (call.measuring()) {
    return;
  }
  const Params params = make_params(args, timeline, premixed);
  if constexpr (is_premixed(KeyDim)) {
    launch_with<Traits<T, KeyDim, Pass::kPremix>>(params, call);
  }
  if (segments.cuts() > 0) {
    launch_pass<T, KeyDim, Pass::kSummarise>(params, plan.wide_summaries, call);
  }
  if (needs_scan) {
    launch_scan(timeline, call);
  }
  launch_pass<T, KeyDim, Pass::kOutput>(params, plan.wide, call);
}

}  // namespace

void launch(const CombaArgs& args, GpuCall& call) {
  if (Sequences(args.v, args.cu_seqlens).count == 0) {
    return;
  }
  with_element_type(args.v.dtype, [&]<class T> {
    if (args.k.shape[3] <= 64) {
      launch_as<T, 64>(args, call);
    } else if (args.k.shape[3] <= 128) {
      launch_as<T, 128>(args, call);
    } else {
      launch_as<T, 256>(args, call);
    }
  });
}

}  // namespace longwave::comba::sm90
