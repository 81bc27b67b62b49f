// What a call needs of the machine, and what it leaves behind there.
#include "longwave/based.h"
#include "runtime/driver_version.h"
#include "support.h"

#if LONGWAVE_CUDA
#include <cuda_runtime_api.h>

#include <thread>

#include "runtime/cuda_status.h"
#include "runtime/driver.h"
#endif

namespace longwave {
namespace {

TEST(Driver, OfAnOlderMajorVersionIsNamed) {
  EXPECT_THAT([] { check_driver_version(12080, 13000); },
              testing::ThrowsMessage<CudaError>(testing::HasSubstr(
                  "built with CUDA 13.0, but the NVIDIA driver supports only CUDA 12.8")));
  EXPECT_THROW(check_driver_version(0, 12080), CudaError);
  EXPECT_NO_THROW(check_driver_version(12020, 12080));
  EXPECT_NO_THROW(check_driver_version(13000, 12080));
}

#if LONGWAVE_CUDA

/// Based on values that are all 1, so that every output is 1. Its kernels need over 48 KB of shared
/// memory, and a workspace.
class GpuContext : public testing::Test, public WorkspaceAllocator {
 protected:
  static constexpr std::int64_t kTokens = 2048;
  static constexpr std::uint16_t kOne = 0x3f80;

  void SetUp() override {
    if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess || count == 0) {
      GTEST_SKIP() << "no GPU was found";
    }
  }

  void* allocate(std::size_t bytes) override {
    void* data = nullptr;
    check_cuda(cudaMalloc(&data, bytes), "allocate");
    return data;
  }

  BasedArgs make_args() {
    const auto tensor = [&](std::int64_t width, std::uint16_t value) {
      const std::vector<std::uint16_t> values(kTokens * width, value);
      void* data = allocate(2 * values.size());
      check_cuda(cudaMemcpy(data, values.data(), 2 * values.size(), cudaMemcpyDefault), "copy");
      return MutableTensorView::dense(data, DType::kBFloat16, 0, {1, kTokens, 1, width});
    };
    return {.q = tensor(16, 0), .k = tensor(16, 0), .v = tensor(64, kOne), .o = tensor(64, 0)};
  }

  static void expect_output(const BasedArgs& args, std::uint16_t value) {
    std::vector<std::uint16_t> o(kTokens * 64);
    check_cuda(cudaMemcpy(o.data(), args.o.data, 2 * o.size(), cudaMemcpyDefault), "copy");
    EXPECT_THAT(o, testing::Each(value));
  }

  void expect_a_right_call() {
    const BasedArgs args = make_args();
    run(args, {.allocator = this});
    expect_output(args, kOne);
  }

  static CUcontext current() {
    CUcontext context = nullptr;
    driver().get_current_context(&context);
    return context;
  }
};

TEST_F(GpuContext, OfTheCallerStaysCurrent) {
  PFN_cuCtxCreate_v3020 create = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuCtxCreate", reinterpret_cast<void**>(&create),
                                              3020, cudaEnableDefault),
             "find cuCtxCreate");
  expect_a_right_call();
  std::thread([&] {
    CUcontext own = nullptr;
    ASSERT_EQ(create(&own, 0, 0), CUDA_SUCCESS);
    expect_a_right_call();
    EXPECT_EQ(current(), own);
  }).join();
}

TEST_F(GpuContext, IsNotLeftInAThreadThatHadNone) {
  const BasedArgs args = make_args();
  const std::size_t bytes = workspace_bytes(args);
  const Context context{.workspace = allocate(bytes), .workspace_bytes = bytes};
  std::thread([&] {
    run(args, context);
    EXPECT_EQ(current(), nullptr);
  }).join();
  expect_output(args, kOne);
}

TEST_F(GpuContext, MayBeReset) {
  expect_a_right_call();
  check_cuda(cudaDeviceReset(), "end the context");
  expect_a_right_call();
}

TEST_F(GpuContext, WithAShortWorkspaceLaunchesNothing) {
  const BasedArgs args = make_args();
  const std::size_t bytes = workspace_bytes(args) - 1;
  EXPECT_THAT(
      refusal_of([&] { run(args, {.workspace = allocate(bytes), .workspace_bytes = bytes}); }),
      testing::StartsWith("workspace: expected at least"));
  expect_output(args, 0);
}

#endif

}  // namespace
}  // namespace longwave
