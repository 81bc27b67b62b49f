#include "longwave/video.h"

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <optional>
#include <tuple>

#include "kernel.h"
#include "longwave/frame_cache.h"
#include "tensors.h"

namespace longwave::binding {
namespace {

std::tuple<Tensor, OptionalTensor> attend(const Tensor& q, const Tensor& k_new, const Tensor& v_new,
                                          const Tensor& k_cache, const Tensor& v_cache,
                                          const Tensor& frame_table, const Tensor& cache_frames,
                                          std::int64_t frame_tokens, std::optional<double> scale,
                                          bool return_lse, const OptionalTensor& frame_bias,
                                          const OptionalTensor& key_centres) {
  VideoAttentionArgs args{.q = input_view("q", q),
                          .k_new = input_view("k_new", k_new),
                          .v_new = input_view("v_new", v_new),
                          .k_cache = input_view("k_cache", k_cache),
                          .v_cache = input_view("v_cache", v_cache),
                          .frame_table = input_view("frame_table", frame_table),
                          .cache_frames = input_view("cache_frames", cache_frames),
                          .frame_tokens = frame_tokens,
                          .o = {},
                          .scale = scale,
                          .frame_bias = input_view("frame_bias", frame_bias),
                          .key_centres = input_view("key_centres", key_centres)};
  const Tensor o = new_like(q);
  args.o = output_view("o", o);
  OptionalTensor lse;
  if (return_lse) {
    lse = new_float32(q, {args.q.shape[0], args.q.shape[2], args.q.shape[1]});
    args.lse = output_view("lse", *lse);
  }
  run_in_torch(args, o);
  return {o, lse};
}

std::tuple<Tensor, OptionalTensor> causal_video_cache_attention(
    const Tensor& q, const Tensor& k_new, const Tensor& v_new, const Tensor& k_cache,
    const Tensor& v_cache, const Tensor& frame_table, const Tensor& cache_frames,
    std::int64_t frame_tokens, std::optional<double> scale, bool return_lse,
    const OptionalTensor& frame_bias) {
  return attend(q, k_new, v_new, k_cache, v_cache, frame_table, cache_frames, frame_tokens, scale,
                return_lse, frame_bias, std::nullopt);
}

/// Compares the stamps. It is part of the operator that reads the frames, so that a compiler cannot
/// move a write between the check and the read.
Tensor checked_counts(const Tensor& frame_table, const Tensor& cache_frames, const Tensor& stamps,
                      const Tensor& current_stamps) {
  Tensor checked = new_like(cache_frames);
  run_in_torch(FrameCheckArgs{.frame_table = input_view("frame_table", frame_table),
                              .cache_frames = input_view("cache_frames", cache_frames),
                              .stamps = input_view("stamps", stamps),
                              .current_stamps = input_view("current_stamps", current_stamps),
                              .checked_frames = output_view("checked_frames", checked)},
               checked);
  return checked;
}

/// Attention through copies of a frame cache's table, counts and stamps.
std::tuple<Tensor, OptionalTensor> video_snapshot_attention(
    const Tensor& q, const Tensor& k_new, const Tensor& v_new, const Tensor& k_cache,
    const Tensor& v_cache, const Tensor& frame_table, const Tensor& cache_frames,
    std::int64_t frame_tokens, std::optional<double> scale, bool return_lse,
    const OptionalTensor& frame_bias, const Tensor& stamps, const Tensor& current_stamps) {
  const Tensor counts = checked_counts(frame_table, cache_frames, stamps, current_stamps);
  return causal_video_cache_attention(q, k_new, v_new, k_cache, v_cache, frame_table, counts,
                                      frame_tokens, scale, return_lse, frame_bias);
}

/// Attention to a quantized frame cache, or with stamps to a snapshot of one.
std::tuple<Tensor, OptionalTensor> quantized_video_attention(
    const Tensor& q, const Tensor& k_new, const Tensor& v_new, const Tensor& k_cache,
    const Tensor& v_cache, const Tensor& frame_table, const Tensor& cache_frames,
    std::int64_t frame_tokens, std::optional<double> scale, bool return_lse,
    const OptionalTensor& frame_bias, const Tensor& key_centres, const OptionalTensor& stamps,
    const OptionalTensor& current_stamps) {
  const Tensor counts =
      stamps ? checked_counts(frame_table, cache_frames, *stamps, current_stamps.value())
             : cache_frames;
  return attend(q, k_new, v_new, k_cache, v_cache, frame_table, counts, frame_tokens, scale,
                return_lse, frame_bias, key_centres);
}

/// Returns the gradients of q, k_new and v_new, and on request those of the caches.
std::tuple<Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor> video_backward(
    const Tensor& q, const Tensor& k_new, const Tensor& v_new, const Tensor& k_cache,
    const Tensor& v_cache, const Tensor& frame_table, const Tensor& cache_frames,
    std::int64_t frame_tokens, std::optional<double> scale, const OptionalTensor& frame_bias,
    const Tensor& o, const Tensor& lse, const Tensor& d_o, const OptionalTensor& d_lse,
    const OptionalTensor& stamps, const OptionalTensor& current_stamps, bool output_d_k_cache,
    bool output_d_v_cache) {
  const Tensor counts =
      stamps ? checked_counts(frame_table, cache_frames, *stamps, current_stamps.value())
             : cache_frames;
  const Tensor d_q = new_like(q);
  const Tensor d_k_new = new_like(k_new);
  const Tensor d_v_new = new_like(v_new);
  VideoAttentionBackwardArgs args{.q = input_view("q", q),
                                  .k_new = input_view("k_new", k_new),
                                  .v_new = input_view("v_new", v_new),
                                  .k_cache = input_view("k_cache", k_cache),
                                  .v_cache = input_view("v_cache", v_cache),
                                  .frame_table = input_view("frame_table", frame_table),
                                  .cache_frames = input_view("cache_frames", counts),
                                  .frame_tokens = frame_tokens,
                                  .o = input_view("o", o),
                                  .lse = input_view("lse", lse),
                                  .d_o = input_view("d_o", d_o),
                                  .d_q = output_view("d_q", d_q),
                                  .d_k_new = output_view("d_k_new", d_k_new),
                                  .d_v_new = output_view("d_v_new", d_v_new),
                                  .scale = scale,
                                  .frame_bias = input_view("frame_bias", frame_bias),
                                  .d_lse = input_view("d_lse", d_lse)};
  OptionalTensor d_k_cache;
  if (output_d_k_cache) {
    d_k_cache = new_like(k_cache);
    args.d_k_cache = output_view("d_k_cache", *d_k_cache);
  }
  OptionalTensor d_v_cache;
  if (output_d_v_cache) {
    d_v_cache = new_like(v_cache);
    args.d_v_cache = output_view("d_v_cache", *d_v_cache);
  }
  run_in_torch(args, d_q);
  return {d_q, d_k_new, d_v_new, d_k_cache, d_v_cache};
}

template <class Library>
void implement(Library& library) {
  library.impl("causal_video_cache_attention", boxed<causal_video_cache_attention>);
  library.impl("video_snapshot_attention", boxed<video_snapshot_attention>);
  library.impl("quantized_video_attention", boxed<quantized_video_attention>);
  library.impl("video_backward", boxed<video_backward>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(longwave, library) {
  library.def(
      "causal_video_cache_attention(Tensor q, Tensor k_new, Tensor v_new, Tensor k_cache,"
      " Tensor v_cache, Tensor frame_table, Tensor cache_frames, SymInt frame_tokens,"
      " float? scale, bool return_lse, Tensor? frame_bias) -> (Tensor, Tensor?)");
  library.def(
      "video_snapshot_attention(Tensor q, Tensor k_new, Tensor v_new, Tensor k_cache,"
      " Tensor v_cache, Tensor frame_table, Tensor cache_frames, SymInt frame_tokens,"
      " float? scale, bool return_lse, Tensor? frame_bias, Tensor stamps, Tensor current_stamps)"
      " -> (Tensor, Tensor?)");
  library.def(
      "quantized_video_attention(Tensor q, Tensor k_new, Tensor v_new, Tensor k_cache,"
      " Tensor v_cache, Tensor frame_table, Tensor cache_frames, SymInt frame_tokens,"
      " float? scale, bool return_lse, Tensor? frame_bias, Tensor key_centres, Tensor? stamps,"
      " Tensor? current_stamps) -> (Tensor, Tensor?)");
  library.def(
      "video_backward(Tensor q, Tensor k_new, Tensor v_new, Tensor k_cache, Tensor v_cache,"
      " Tensor frame_table, Tensor cache_frames, SymInt frame_tokens, float? scale,"
      " Tensor? frame_bias, Tensor o, Tensor lse, Tensor d_o, Tensor? d_lse, Tensor? stamps,"
      " Tensor? current_stamps, bool output_d_k_cache, bool output_d_v_cache)"
      " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(longwave, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CUDA, library) { implement(library); }

}  // namespace longwave::binding
