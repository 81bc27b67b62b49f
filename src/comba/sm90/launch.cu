#include "comba/plan.h"
#include "comba/sm90/kernel.cuh"
#include "comba/sm90/launch.h"
#include "runtime/gpu_call.h"
#include "runtime/tensor_map.h"

namespace longwave::comba::sm90 {
namespace {

GateTensor gate_tensor(const TensorView& view) {
  return {Strided(view), view.dtype == DType::kFloat32};
}

template <class C>
void launch_with(const CombaArgs& args, GpuCall& call) {
  if (call.measuring()) {
    return;
  }
  const auto [batch, length, heads, value_dim, unused] = args.v.shape;
  const Params params{
      .q = make_tile_map(args.q, kChunk),
      .k = make_tile_map(args.k, kChunk),
      .p = make_tile_map(args.p.value_or(args.k), kChunk),
      .v = make_tile_map(args.v, kChunk),
      .o = make_tile_map(args.o, kChunk),
      .g = gate_tensor(args.g),
      .beta = gate_tensor(args.beta),
      .length = static_cast<int>(length),
      .value_heads = static_cast<int>(heads),
      .heads_per_key = static_cast<int>(heads / args.k.shape[2]),
      .slices = static_cast<int>(ceil_div(value_dim, C::kValueColumns)),
      .scale = args.scale.value(),
  };
  call.launch(comba_forward<C>,
              {.grid = static_cast<unsigned>(batch * heads * params.slices),
               .threads = C::kThreads,
               .shared_bytes = sizeof(Shared<C>)},
              params);
}

template <class T, int KeyDim>
void launch_as(const CombaArgs& args, GpuCall& call) {
  const auto [batch, length, heads, value_dim, unused] = args.v.shape;
  if (columns_per_block(batch * heads, value_dim, call.device().multiprocessors) == 64) {
    launch_with<Traits<T, KeyDim, 1>>(args, call);
  } else {
    launch_with<Traits<T, KeyDim, 2>>(args, call);
  }
}

}  // namespace

void launch(const CombaArgs& args, GpuCall& call) {
  with_element_type(args.v.dtype, [&]<class T> {
    if (args.k.shape[3] <= 64) {
      launch_as<T, 64>(args, call);
    } else {
      launch_as<T, 128>(args, call);
    }
  });
}

}  // namespace longwave::comba::sm90
