#include "based/passes.cuh"
#include "based/workspace.h"
#include "device/sync.cuh"
#include "runtime/gpu_call.h"

namespace longwave::based::passes {
namespace {

struct FactorParams {
  WarpPerToken grid;
  Channels<const void> o, d_o;
  Strided denominators;
  MutableStrided factors;
  int value_dim;
};

/// gain = 1 / n and last = -d_o . o / n, a warp for each query. No shared memory.
template <class T>
__global__ void __launch_bounds__(WarpPerToken::kThreads)
    query_factors(const __grid_constant__ FactorParams params) {
  pdl_wait_and_launch_dependents();
  if (params.grid.idle()) {
    return;
  }
  const TokenIndex place = params.grid.place();
  const float gain = 1 / *params.denominators.at<float>(place.batch, place.token, place.head);
  float product = 0;
  for (int column = lane_index(); column < params.value_dim; column += kWarpThreads) {
    product += static_cast<float>(*params.o.at<T>(place, column)) *
               static_cast<float>(*params.d_o.at<T>(place, column));
  }
  const Factors factors{gain, -gain * sum_over_lanes(product)};
  if (lane_index() == 0) {
    *params.factors.at<Factors>(place.batch, place.token, place.head) = factors;
  }
}

Strided launch_query_factors(const BasedBackwardArgs& args, GpuCall& call) {
  const WarpPerToken grid(args.v);
  // Strides count Factors, which are as large as int64.
  const MutableTensorView factors = allocate_factors(DType::kInt64, args.v, grid.heads, call);
  const FactorParams params{.grid = grid,
                            .o = Channels(args.o),
                            .d_o = Channels(args.d_o),
                            .denominators = Strided(*args.denominators),
                            .factors = MutableStrided(factors),
                            .value_dim = static_cast<int>(args.v.shape[3])};
  if (grid.count > 0) {
    with_float_type(args.v.dtype, [&]<class T>() {
      call.launch(query_factors<T>,
                  {.grid = grid.blocks(), .threads = WarpPerToken::kThreads, .pdl = true}, params);
    });
  }
  return Strided(factors);
}

template <class Args>
Pass pass_for_queries(const Args& args, const MutableTensorView& result) {
  return {.target = {.keys = Channels(args.q), .scale = args.scale.value()},
          .source = {.keys = Channels(args.k), .values = Channels(args.v)},
          .result = Channels(result),
          .sequences = Sequences(args.v, args.cu_seqlens),
          .heads = static_cast<int>(args.v.shape[2]),
          .key_dim = static_cast<int>(args.k.shape[3]),
          .value_dim = static_cast<int>(args.v.shape[3])};
}

Pass pass_for_keys(Pass for_queries, const MutableTensorView& result) {
  Pass pass = for_queries;
  pass.target = for_queries.source;
  pass.source = for_queries.target;
  pass.for_keys = true;
  pass.result = Channels(result);
  return pass;
}

}  // namespace

Pass output_pass(const BasedArgs& args) {
  Pass pass = pass_for_queries(args, args.o);
  pass.divides = args.use_norm;
  if (args.denominators) {
    pass.denominators = MutableStrided(*args.denominators);
  }
  return pass;
}

GradientPasses prepare_gradient_passes(const BasedBackwardArgs& args, GpuCall& call) {
  Pass d_q = pass_for_queries(args, args.d_q);
  d_q.target.values = Channels(args.d_o);
  d_q.target.common = {.gain = 1, .last = 0};
  if (args.denominators) {
    d_q.target.by_token = launch_query_factors(args, call);
  }
  return {d_q, pass_for_keys(d_q, args.d_k), pass_for_keys(d_q, args.d_v)};
}

}  // namespace longwave::based::passes
