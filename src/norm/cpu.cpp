// The gated norm as it is defined, a row at a time.

#include <algorithm>
#include <cmath>
#include <vector>

#include "common/strided.h"
#include "cpu/elements.h"
#include "cpu/math.h"
#include "norm/dispatch.h"
#include "norm/plan.h"

namespace longwave::norm {
namespace {

template <class View>
View row_of(View view, std::int64_t row) {
  for (int axis = view.rank - 2; axis >= 0; --axis) {
    view.data = address(view, row % view.shape[axis] * view.strides[axis]);
    row /= view.shape[axis];
  }
  view.shape[0] = view.shape[view.rank - 1];
  view.strides[0] = view.strides[view.rank - 1];
  view.rank = 1;
  return view;
}

/// Divides `x` by its root mean square, and returns the factor.
float normalize(Vector& x, float eps) {
  const float factor = 1 / std::sqrt(dot(x, x) / static_cast<float>(x.size()) + eps);
  multiply(x, factor);
  return factor;
}

float activate(float gate, NormGate activation) {
  return activation == NormGate::kSilu ? gate * sigmoid(gate) : sigmoid(gate);
}

float slope(float gate, NormGate activation) {
  return (activation == NormGate::kSilu ? sigmoid(gate) : 0) +
         activate(gate, activation) * sigmoid(-gate);
}

}  // namespace

void forward_on_cpu(const GatedRmsNormArgs& args) {
  const Vector weight = vector_of(args.weight);
  const std::int64_t rows = count_rows(args.x);
#pragma omp parallel for
  for (std::int64_t row = 0; row < rows; ++row) {
    Vector y = vector_of(row_of(args.x, row));
    const Vector gate = vector_of(row_of(args.gate, row));
    normalize(y, args.eps);
    for (std::size_t i = 0; i < y.size(); ++i) {
      y[i] *= weight[i] * activate(gate[i], args.activation);
    }
    store_row(row_of(args.y, row), y);
  }
}

void backward_on_cpu(const GatedRmsNormBackwardArgs& args) {
  const Vector weight = vector_of(args.weight);
  const std::size_t width = weight.size();
  const std::int64_t rows = count_rows(args.x);
  // A fixed division of the rows, so that the sums do not depend on the number of threads.
  constexpr std::int64_t kParts = 64;
  const std::int64_t part_rows = std::max<std::int64_t>(ceil_div(rows, kParts), 1);
  std::vector partials(ceil_div(rows, part_rows), std::vector<double>(width));
#pragma omp parallel for schedule(static, part_rows)
  for (std::int64_t row = 0; row < rows; ++row) {
    Vector normed = vector_of(row_of(args.x, row));
    const Vector gate = vector_of(row_of(args.gate, row));
    const Vector d_y = vector_of(row_of(args.d_y, row));
    const float factor = normalize(normed, args.eps);
    Vector d_x(width);
    Vector d_gate(width);
    for (std::size_t i = 0; i < width; ++i) {
      const float gated = d_y[i] * activate(gate[i], args.activation);
      d_x[i] = gated * weight[i];
      d_gate[i] = d_y[i] * normed[i] * weight[i] * slope(gate[i], args.activation);
      partials[row / part_rows][i] += gated * normed[i];
    }
    add_scaled(d_x, -dot(d_x, normed) / static_cast<float>(width), normed);
    multiply(d_x, factor);
    store_row(row_of(args.d_x, row), d_x);
    store_row(row_of(args.d_gate, row), d_gate);
  }
  for (std::size_t i = 0; i < width; ++i) {
    double sum = 0;
    for (const auto& partial : partials) {
      sum += partial[i];
    }
    store(at(args.d_weight, static_cast<std::int64_t>(i)), static_cast<float>(sum));
  }
}

}  // namespace longwave::norm
