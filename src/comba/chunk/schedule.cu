// The tile scheduler of a varlen call. Only the device knows the lengths, so one block
// decides whether splits pay, and lists the segments that the chunk kernel has to run: without
// padding or short sequences, and roughly longest first. Their order does not change any result.
// The other blocks copy the initial states that a call in place could overwrite too early.
#include "comba/chunk/segments.h"
#include "device/numeric.cuh"
#include "device/sync.cuh"
#include "runtime/gpu_call.h"

namespace longwave::comba {
namespace {

constexpr int kThreads = 256;
constexpr int kBuckets = 32;
constexpr int kThreadElements = 16;  // of a copy

/// By the power of two in its chunks; 0 is for the longest.
__device__ int bucket_of(int length) { return min(__clz(ceil_div(length, kChunk)), kBuckets - 1); }

constexpr int blocks_per_copy(const SegmentStates& states) {
  return ceil_div(states.key_dim * states.value_dim, kThreads * kThreadElements);
}

template <class Stored>
__device__ void copy_part(const SegmentStates& states, const StateMatrix& from,
                          const StateMatrix& to, int part) {
  const bool along_keys = from.key_stride == 1;
  const int width = along_keys ? states.key_dim : states.value_dim;
  const int first = part * kThreads * kThreadElements + static_cast<int>(threadIdx.x);
  const int end = states.key_dim * states.value_dim;
  Stored values[kThreadElements];
#pragma unroll
  for (int i = 0; i < kThreadElements; ++i) {
    const int n = min(first + i * kThreads, end - 1);
    values[i] =
        *from.at<Stored>(along_keys ? n % width : n / width, along_keys ? n / width : n % width);
  }
#pragma unroll
  for (int i = 0; i < kThreadElements; ++i) {
    if (first + i * kThreads < end) {
      static_cast<float*>(to.data)[first + i * kThreads] = static_cast<float>(values[i]);
    }
  }
}

/// The blocks are (splits, heads, parts of a state), flat.
__device__ void copy_initial_state(const Schedule& schedule, int block) {
  const SegmentStates& states = schedule.states;
  const int part = block % blocks_per_copy(states);
  const int head = block / blocks_per_copy(states) % states.heads;
  const int split = block / blocks_per_copy(states) / states.heads;
  const Segment segment = states.segments.before(split);
  if (segment.sequence < 0 || segment.from_split >= 0) {
    return;
  }
  const StateMatrix from = states.initial(schedule.slots[segment.sequence], head);
  const StateMatrix to = states.initial_copies(split, head);
  if (from.data == nullptr) {
    return;
  }
  if (from.dtype == DType::kFloat32) {
    copy_part<float>(states, from, to, part);
  } else if (from.dtype == DType::kFloat16) {
    copy_part<Float16>(states, from, to, part);
  } else {
    copy_part<BFloat16>(states, from, to, part);
  }
}

__device__ void write_table(const Schedule& schedule) {
  __shared__ int bucket_sizes[kBuckets], bucket_fills[kBuckets];
  __shared__ Load load;
  const int thread = static_cast<int>(threadIdx.x);
  if (thread < kBuckets) {
    bucket_sizes[thread] = bucket_fills[thread] = 0;
  }
  if (thread == 0) {
    load = {};
    *schedule.states.next_work_item = 0;
  }
  __syncthreads();

  Segments segments = schedule.states.segments;
  const Sequences& sequences = segments.sequences;
  const auto is_listed = [&](int sequence) {
    const int length = sequences[sequence].length;
    return schedule.slots[sequence] >= 0 && length > schedule.short_tokens;
  };
  for (int sequence = thread; sequence < sequences.count; sequence += kThreads) {
    const int length = sequences[sequence].length;
    if (is_listed(sequence)) {
      atomicAdd(&bucket_sizes[bucket_of(length)], 1);
      atomicAdd(&load.chunks, ceil_div(length, kChunk));
      atomicMax(&load.most_chunks, ceil_div(length, kChunk));
    }
    if (length > 0) {
      atomicAdd(&load.sequences, 1);
    }
  }
  __syncthreads();

  if (!TimeModel(schedule.problem).splits_pay(schedule.plan, load)) {
    segments.longest_unsplit = kMaxTokens;
  }
  const auto resolved = [&](Segment segment) {
    if (segment.sequence < 0 || !is_listed(segment.sequence)) {
      return Segment{};
    }
    segment.slot = schedule.slots[segment.sequence];
    segment.reads_slot = schedule.slots.is_read(segment.sequence);
    return segment;
  };
  const auto listed_before = [&](int bucket) {
    int count = 0;
    for (int i = 0; i < bucket; ++i) {
      count += bucket_sizes[i];
    }
    return count;
  };
  Segment* firsts = schedule.table + segments.splits();
  for (int split = thread; split < segments.splits(); split += kThreads) {
    schedule.table[split] = resolved(segments[split]);
    firsts[schedule.first_segments + split] = resolved(segments.before(split));
  }
  for (int sequence = thread; sequence < sequences.count; sequence += kThreads) {
    if (is_listed(sequence)) {
      const int bucket = bucket_of(sequences[sequence].length);
      // Only bad bounds, whose sequences overlap, can list more than there is room for.
      if (const int place = listed_before(bucket) + atomicAdd(&bucket_fills[bucket], 1);
          place < schedule.first_segments) {
        firsts[place] = resolved(segments[segments.splits() + sequence]);
      }
    }
  }
  for (int place = listed_before(kBuckets) + thread; place < schedule.first_segments;
       place += kThreads) {
    firsts[place] = {};
  }
}

__global__ void __launch_bounds__(kThreads)
    schedule_segments(const __grid_constant__ Schedule schedule) {
  if (blockIdx.x > 0) {
    copy_initial_state(schedule, static_cast<int>(blockIdx.x) - 1);
    return;
  }
  write_table(schedule);
  pdl_wait();  // the kernel that zeroes the padding runs beside this one
}

}  // namespace

void launch_schedule(const Schedule& schedule, GpuCall& call) {
  const SegmentStates& states = schedule.states;
  const int copies =
      states.initial_copies.first.data != nullptr ? states.segments.splits() * states.heads : 0;
  call.launch(
      schedule_segments,
      {.grid = dim3(1 + copies * blocks_per_copy(states)), .threads = kThreads, .pdl = true},
      schedule);
}

}  // namespace longwave::comba
