#include "longwave/comba.h"

#include <torch/csrc/stable/library.h>

#include <optional>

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

template <class Library>
void implement(Library& library) {
  library.impl("comba_forward", TORCH_BOX(&comba_forward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(longwave, library) {
  library.def(
      "comba_forward(Tensor q, Tensor k, Tensor v, Tensor p, Tensor beta, Tensor g, float? scale)"
      " -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(longwave, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(longwave, CUDA, library) { implement(library); }

}  // namespace longwave::binding
