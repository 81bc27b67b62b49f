#include "longwave/frame_cache.h"

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <optional>
#include <tuple>

#include "kernel.h"
#include "tensors.h"

namespace longwave::binding {
namespace {

void write_frames(const Tensor& k_cache, const Tensor& v_cache, const Tensor& frame_table,
                  const Tensor& cache_frames, const Tensor& frames_seen, std::int64_t sink,
                  const Tensor& k, const Tensor& v, std::optional<std::int64_t> start,
                  const OptionalTensor& stamps, const OptionalTensor& key_centres,
                  std::int64_t frame_tokens) {
  FrameCache cache{.k_cache = output_view("k_cache", k_cache),
                   .v_cache = output_view("v_cache", v_cache),
                   .frame_table = output_view("frame_table", frame_table),
                   .cache_frames = output_view("cache_frames", cache_frames),
                   .frames_seen = output_view("frames_seen", frames_seen),
                   .sink = sink,
                   .frame_tokens = frame_tokens};
  if (stamps) {
    cache.stamps = output_view("stamps", *stamps);
  }
  if (key_centres) {
    cache.key_centres = output_view("key_centres", *key_centres);
  }
  const FrameWriteArgs args{
      .cache = cache, .k = input_view("k", k), .v = input_view("v", v), .start = start};
  run_in_torch(args, k_cache);
}

void hash_frames(const Tensor& k_cache, const Tensor& v_cache, const Tensor& frame_table,
                 const Tensor& cache_frames, const Tensor& checksums) {
  run_in_torch(FrameChecksumArgs{.k_cache = input_view("k_cache", k_cache),
                                 .v_cache = input_view("v_cache", v_cache),
                                 .frame_table = input_view("frame_table", frame_table),
                                 .cache_frames = input_view("cache_frames", cache_frames),
                                 .checksums = output_view("checksums", checksums)},
               checksums);
}

std::tuple<std::int64_t, std::int64_t> frame_bytes(std::int64_t frame_tokens,
                                                   std::int64_t head_dim) {
  const auto [keys, values] = quantized_frame_bytes(frame_tokens, head_dim);
  return {keys, values};
}

template <class Library>
void implement(Library& library) {
  library.impl("write_frames", boxed<write_frames>);
  library.impl("hash_frames", boxed<hash_frames>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(longwave, library) {
  library.def(
      "write_frames(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor(c!) frame_table,"
      " Tensor(d!) cache_frames, Tensor(e!) frames_seen, SymInt sink, Tensor k, Tensor v,"
      " SymInt? start, Tensor(f!)? stamps=None, Tensor(g!)? key_centres=None,"
      " SymInt frame_tokens=0) -> ()");
  library.def("quantized_frame_bytes(int frame_tokens, int head_dim) -> (int, int)");
  library.def(
      "hash_frames(Tensor k_cache, Tensor v_cache, Tensor frame_table, Tensor cache_frames,"
      " Tensor(a!) checksums) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(longwave, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CUDA, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CompositeExplicitAutograd, library) {
  library.impl("quantized_frame_bytes", boxed<frame_bytes>);
}

}  // namespace longwave::binding
