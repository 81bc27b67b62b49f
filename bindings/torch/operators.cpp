// The operators in torch.ops.longwave.

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <cstdint>
#include <optional>
#include <tuple>

#include "longwave/based.h"
#include "longwave/comba.h"
#include "longwave/video.h"
#include "tensors.h"

namespace longwave::binding {
namespace {

Tensor comba_forward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& p,
                     const Tensor& beta, const Tensor& g, std::optional<double> scale) {
  CombaArgs args{.q = input_view("q", q),
                 .k = input_view("k", k),
                 .v = input_view("v", v),
                 .p = input_view("p", p),
                 .beta = input_view("beta", beta),
                 .g = input_view("g", g),
                 .o = {},
                 .scale = scale};
  Tensor o = dense_like(v);
  args.o = output_view("o", o);
  run_in_torch(args, o);
  return o;
}

Tensor parallel_based(const Tensor& q, const Tensor& k, const Tensor& v,
                      std::optional<double> scale, bool use_norm) {
  BasedArgs args{.q = input_view("q", q),
                 .k = input_view("k", k),
                 .v = input_view("v", v),
                 .o = {},
                 .scale = scale,
                 .use_norm = use_norm};
  Tensor o = dense_like(v);
  args.o = output_view("o", o);
  run_in_torch(args, o);
  return o;
}

std::tuple<Tensor, std::optional<Tensor>> causal_video_cache_attention(
    const Tensor& q, const Tensor& k_new, const Tensor& v_new, const Tensor& k_cache,
    const Tensor& v_cache, const Tensor& frame_table, const Tensor& cache_frames,
    std::int64_t frame_tokens, std::optional<double> scale, bool return_lse,
    const std::optional<Tensor>& frame_bias) {
  VideoAttentionArgs args{.q = input_view("q", q),
                          .k_new = input_view("k_new", k_new),
                          .v_new = input_view("v_new", v_new),
                          .k_cache = input_view("k_cache", k_cache),
                          .v_cache = input_view("v_cache", v_cache),
                          .frame_table = input_view("frame_table", frame_table),
                          .cache_frames = input_view("cache_frames", cache_frames),
                          .frame_tokens = frame_tokens,
                          .o = {},
                          .scale = scale};
  if (frame_bias) {
    args.frame_bias = input_view("frame_bias", *frame_bias);
  }
  const Tensor o = dense_like(q);
  args.o = output_view("o", o);
  std::optional<Tensor> lse;
  if (return_lse) {
    lse = torch::stable::new_empty(q, {args.q.shape[0], args.q.shape[2], args.q.shape[1]},
                                   torch::headeronly::ScalarType::Float);
    args.lse = output_view("lse", *lse);
  }
  run_in_torch(args, o);
  return {o, lse};
}

template <class Library>
void implement(Library& library) {
  library.impl("comba_forward", TORCH_BOX(&comba_forward));
  library.impl("parallel_based", TORCH_BOX(&parallel_based));
  library.impl("causal_video_cache_attention", TORCH_BOX(&causal_video_cache_attention));
}

}  // namespace

STABLE_TORCH_LIBRARY(longwave, library) {
  library.def(
      "comba_forward(Tensor q, Tensor k, Tensor v, Tensor p, Tensor beta, Tensor g, float? scale)"
      " -> Tensor");
  library.def(
      "parallel_based(Tensor q, Tensor k, Tensor v, float? scale, bool use_norm) -> Tensor");
  library.def(
      "causal_video_cache_attention(Tensor q, Tensor k_new, Tensor v_new, Tensor k_cache,"
      " Tensor v_cache, Tensor frame_table, Tensor cache_frames, SymInt frame_tokens,"
      " float? scale, bool return_lse, Tensor? frame_bias) -> (Tensor, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(longwave, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CUDA, library) { implement(library); }

}  // namespace longwave::binding
