#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

// The little linear algebra that the CPU back ends are written in.
namespace longwave {

using Vector = std::vector<float>;

/// Row-major, and zero at first.
class Matrix {
 public:
  Matrix(std::int64_t rows, std::int64_t columns) : columns_(columns), values_(rows * columns) {}

  std::span<float> operator[](std::int64_t row) {
    return std::span(values_).subspan(row * columns_, columns_);
  }
  std::span<const float> operator[](std::int64_t row) const {
    return std::span(values_).subspan(row * columns_, columns_);
  }

 private:
  std::int64_t columns_;
  Vector values_;
};

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

inline float dot(std::span<const float> x, std::span<const float> y) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t i = 0; i < x.size(); ++i) {
    sum += x[i] * y[i];
  }
  return sum;
}

/// y += factor x
inline void add_scaled(std::span<float> y, float factor, std::span<const float> x) {
#pragma omp simd
  for (std::size_t i = 0; i < y.size(); ++i) {
    y[i] += factor * x[i];
  }
}

/// y *= factor
inline void multiply(std::span<float> y, float factor) {
  for (float& value : y) {
    value *= factor;
  }
}

}  // namespace longwave
