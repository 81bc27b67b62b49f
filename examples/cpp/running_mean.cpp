// Based attention on CPU tensors. When all keys are equal, a query weighs them all alike, so its
// output is the mean of the values so far.

#include <longwave/based.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <vector>

int main() {
  constexpr std::int64_t kTokens = 6;
  constexpr std::int64_t kKeyDim = 16;

  std::vector<float> keys(kTokens * kKeyDim, 0.5F);
  std::vector<float> values(kTokens);
  std::vector<float> output(kTokens);
  std::iota(values.begin(), values.end(), 0.0F);

  // One sequence of one head. For a GPU, give device pointers, a 16-bit dtype and the GPU's index.
  const auto view = [](std::vector<float>& data, std::int64_t width) {
    return longwave::MutableTensorView::dense(data.data(), longwave::DType::kFloat32,
                                              longwave::kCpu, {1, kTokens, 1, width});
  };
  const longwave::BasedArgs args{
      .q = view(keys, kKeyDim),
      .k = view(keys, kKeyDim),
      .v = view(values, 1),
      .o = view(output, 1),
  };

  // For a GPU, the workspace is device memory and the stream is a cudaStream_t.
  std::vector<std::byte> workspace(longwave::workspace_bytes(args));
  const longwave::Context context{
      .workspace = workspace.data(),
      .workspace_bytes = workspace.size(),
      .stream = nullptr,
  };
  longwave::run(args, context);

  bool right = true;
  for (std::size_t t = 0; t < output.size(); ++t) {
    const float mean = values[t] / 2;
    std::cout << "token " << t << ": " << output[t] << ", expected " << mean << '\n';
    right = right && std::abs(output[t] - mean) < 1e-5F;
  }
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
