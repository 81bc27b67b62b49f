#include "longwave/based.h"

#include <torch/csrc/stable/library.h>

#include <optional>

#include "tensors.h"

namespace longwave::binding {
namespace {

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

template <class Library>
void implement(Library& library) {
  library.impl("parallel_based", TORCH_BOX(&parallel_based));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(longwave, library) {
  library.def(
      "parallel_based(Tensor q, Tensor k, Tensor v, float? scale, bool use_norm) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(longwave, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CUDA, library) { implement(library); }

}  // namespace longwave::binding
