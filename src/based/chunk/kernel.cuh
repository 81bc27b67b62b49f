// The main kernels of Based's chunkwise-parallel form. With features f such that
// w_ij = f(q_i) . f(k_j),
//
//     o_i = f(q_i) M                               inter-chunk
//         + sum over j <= i of w_ij (v_j, 1)       intra-chunk
//     M   = sum of f(k_j) (v_j, 1) over all tokens before the chunk
//
// where the last column is the denominator. A block has one group of chunks, and one mainloop for
// two passes over them. The first only sums M, to the group's partial state. A scan (prefix.cuh)
// turns those into prefix states, the M before each group, from which the second pass starts. In a
// cluster the scan runs between the passes of one launch; else each of the three is a launch.
//
// Keys with an offset enter the features as differences from a centre (based/centre.cuh).
//
// The backward kernel runs several jobs in one grid: d_q with M, and d_k and d_v, backwards in
// time, with the sums of f(q_i) times the gradients of numerator and denominator.
//
// Roles      Two consumer warpgroups compute 64 rows of each chunk. Under the causal mask the lower
//            rows have twice the intra-chunk work, so the two take them in turn. They are also the
//            cp.async producers.
//            The state warpgroup keeps M in fp32 accumulators, and stores a 16-bit copy of it as
//            the B operand of the consumers' inter-chunk GEMM.
// Shared     The pipeline stages, the row tiles and the copy of M; on Hopper also a partial state.
// Pipelines  chunk_pipeline     From the consumers' cp.async to all three warpgroups. Iterations
//                               count on from the first pass into the second.
//            operand_pipeline   From the state warpgroup to the consumers; one stage. They read it
//                               first, so the next copy is stored during their intra-chunk GEMMs.
#pragma once

#include "based/chunk/key_gradient.cuh"
#include "based/chunk/loader.cuh"
#include "based/chunk/output.cuh"
#include "based/chunk/prefix.cuh"
#include "based/chunk/running_centre.cuh"
#include "based/chunk/state_io.cuh"
#include "based/chunk/state_update.cuh"

namespace longwave::based {

/// `IsForward`: the block belongs to the forward kernel. `Backwards`: time runs backwards in it.
template <class C, bool IsForward, bool Backwards>
class ChunkKernel {
 public:
  __device__ ChunkKernel(const Params& params, const Job& job)
      : params_(params), work_{params, job, shared().rows} {}

  __device__ __forceinline__ void run() {
    if (work_.groups_after < 0) {
      return;
    }
    if (threadIdx.x == kMainThreads - 1) {
      shared().chunk_pipeline.init(kConsumerThreads, kMainThreads);
      shared().operand_pipeline.init(kWarpgroupThreads, kConsumerThreads);
    }
    const int warp = warp_index();
    work_.find_rows(warp);
    __syncthreads();
    // Without int{}, clang takes a template that only ADL can find for a comparison.
    if (warp < kConsumerWarps) {
      set_max_registers<int{C::kConsumerRegisters}, C::kLaunchRegisters>(Arch{});
      consumer_mainloop(warp);
    } else {
      set_max_registers<int{C::kStateRegisters}, C::kLaunchRegisters>(Arch{});
      state_mainloop(warp & (kWarpgroupWarps - 1));
    }
  }

 private:
  using Arch = typename C::Arch;
  static_assert(sizeof(SharedStorage<C, IsForward>) <= Arch::kSharedLimit);

  __device__ static SharedStorage<C, IsForward>& shared() {
    return shared_memory<SharedStorage<C, IsForward>>();
  }

  [[nodiscard]] __device__ bool is_in_cluster() const {
    return kIsSm90<Arch> && params_.pass == Pass::kBoth;
  }

  /// The state warpgroup.
  __device__ __forceinline__ void state_mainloop(int warp) {
    shared().last_column.set(kWarpThreads * warp, lane_index(), 1);
    // Queries are summed for keys that come later in the mainloop, so all have one centre.
    const float centre = Backwards && work_.job.state == kOfQueries ? centre_of(work_.span) : 0;
    if (work_.partial_chunks() > 0) {
      sum_partial_state(warp, Backwards ? centre : centre_of(work_.own_span()));
    }
    if (params_.pass != Pass::kPartialStates) {
      sum_from_prefix_state(warp, centre);
    }
  }

  [[nodiscard]] __device__ float centre_of(const Span& span) const {
    return sampled_centre<C::kKeyDim>(params_.directions[0].keys, params_.key_dim, span, work_.head,
                                      C::kIsHalf);
  }

  /// The first pass. Only later groups read its result, so the centre may depend on all its keys.
  __device__ __forceinline__ void sum_partial_state(int warp, float centre) {
    StateAccumulator<C> state{warp};
#pragma unroll 1
    for (int chunk = 0; chunk < work_.chunks; ++chunk) {
      add_chunk(state, centre, wait_for_stage(chunk), kChunk);
      shared().chunk_pipeline.consumer_release(chunk);
    }
    remove_centre_and_scales(state, centre);
    state.store(partial_state(work_.group.index));
  }

  /// A cluster has each block's partial state, and later its prefix state, in its shared memory.
  [[nodiscard]] __device__ PartialState<C>& partial_state(int group) const {
    if constexpr (kIsSm90<Arch>) {
      if (is_in_cluster()) {
        return shared().partial_state;
      }
    }
    return work_.partial_state(group);
  }

  /// The second pass. It stores the operand before it adds each chunk.
  __device__ __forceinline__ void sum_from_prefix_state(int warp, float centre) {
    auto& scratch = shared().scratch;
    StateAccumulator<C> state{warp};
    const bool has_prefix = load_prefix_state(state);
    const int chunks = work_.result_chunks();
    if (!Backwards && has_prefix && chunks > 0) {
      move_centre(state, centre, next_centre<C>(moments_of(state, centre, scratch)), scratch);
    }
    const bool stores_state = (IsForward || Backwards) && work_.stores_state();
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if (work_.has_results()) {
        store_operand(state, centre, chunk);
      }
      const int iteration = work_.partial_chunks() + chunk;
      const ChunkStage<C>& stage = wait_for_stage(iteration);
      if (work_.has_results()) {
        shared().operand_pipeline.producer_commit(chunk);
      }
      if (chunk + 1 == chunks && !stores_state) {
        return;
      }
      const int tokens = work_.tokens_from(chunk);
      if (!Backwards && checks_centre(chunk, centre)) {
        follow_keys(state, centre, chunk == 0 && !has_prefix, stage, tokens, scratch);
      }
      add_chunk(state, centre, stage, tokens);
      shared().chunk_pipeline.consumer_release(iteration);
    }
    if (stores_state) {
      remove_centre_and_scales(state, centre);
      store_final_state(state, work_);
    }
  }

  __device__ __forceinline__ static void remove_centre_and_scales(StateAccumulator<C>& state,
                                                                  float centre) {
    if constexpr (!Backwards) {
      move_centre(state, centre, 0, shared().scratch);
    }
    state.rescale({1, 1});
  }

  /// Returns whether there is one. In a cluster it waits for the consumers' scan.
  __device__ __forceinline__ bool load_prefix_state(StateAccumulator<C>& state) {
    const int earlier = work_.group.index;
    if constexpr (kIsSm90<Arch>) {
      if (is_in_cluster()) {
        cluster_sync_shared(Arch{});
        cluster_sync_shared(Arch{});
      }
    }
    if (earlier > 0) {
      const PartialState<C>& prefix = partial_state(earlier - 1);
      pdl_wait();
      state.load(prefix);
    }
    const bool has_initial_state = params_.initial_states[Backwards].data != nullptr;
    if (has_initial_state) {
      add_initial_state(state, work_);
    }
    return earlier > 0 || has_initial_state;
  }

  __device__ __forceinline__ void store_operand(StateAccumulator<C>& state, float centre,
                                                int chunk) {
    shared().operand_pipeline.producer_acquire(chunk);
    state.store_operand(shared().operand, params_.scale, shared().scratch);
    if (state.warp == 0) {
      shared().operand.centre.set(centre);
    }
  }

  __device__ __forceinline__ void add_chunk(StateAccumulator<C>& state, float centre,
                                            const ChunkStage<C>& stage, int tokens) const {
    StateUpdate<C, Backwards>(state, centre, stage, shared().scratch)
        .run(tokens, params_.scale, shared().last_column);
  }

  /// For the state warpgroup. Its proxy fence also covers the operand and the last column, and the
  /// consumers' GEMMs come after it.
  __device__ static const ChunkStage<C>& wait_for_stage(int iteration) {
    shared().chunk_pipeline.consumer_wait(iteration);
    fence_proxy_async(Arch{});
    return shared().chunk(iteration);
  }

  /// A consumer warp. In the first pass it only loads.
  __device__ __forceinline__ void consumer_mainloop(int warp) {
    const int partial_chunks = work_.partial_chunks();
    const int iterations = partial_chunks + work_.result_chunks();
    load_row_tile(0, warp);
#pragma unroll 1
    for (int iteration = -C::kPrefetch; iteration <= iterations; ++iteration) {
      if (const int ahead = iteration + C::kPrefetch; ahead < iterations) {
        const bool is_partial = ahead < partial_chunks;
        load_stage(ahead, is_partial ? ahead : ahead - partial_chunks, is_partial);
      }
      if constexpr (!IsForward) {
        cp_async_commit();
      }
      const int chunk = iteration - partial_chunks;
      if constexpr (kIsSm90<Arch>) {
        if (chunk == 0 && is_in_cluster()) {
          cluster_sync_shared(Arch{});
          scan_in_cluster(Arch{}, shared().partial_state, work_.group.index, params_.most_groups);
          cluster_sync(Arch{});
        }
      }
      if (iteration < 0 || iteration == iterations) {
        continue;
      }
      if (chunk >= 0 && work_.has_results()) {
        compute_chunk(chunk, iteration, warp);
      } else {
        shared().chunk_pipeline.consumer_release(iteration);
      }
    }
    cp_async_commit();
    cp_async_wait<0>();
  }

  __device__ __forceinline__ void load_stage(int iteration, int chunk, bool is_partial) {
    ChunkStage<C>& stage = shared().chunk(iteration);
    shared().chunk_pipeline.producer_acquire(iteration);
    load_tiles(stage, work_, chunk, !is_partial);
    if (!IsForward && (Backwards || !is_partial)) {
      load_factors(stage.factors, work_, chunk);
    }
    cp_async_arrive(shared().chunk_pipeline.full(iteration));
  }

  /// The warp's first row in a chunk.
  __device__ static int top_of(int chunk, int warp) {
    return kFrag * (warp ^ (chunk % 2 * kWarpgroupWarps));
  }

  /// The targets' values, for d_q or d_k, as a cp.async group.
  __device__ __forceinline__ void load_row_tile(int chunk, int warp) {
    if (!IsForward && work_.job.keys && chunk < work_.result_chunks()) {
      load_target_values(shared().row_tiles[warp], work_, chunk, top_of(chunk, warp));
      cp_async_commit();
    }
  }

  __device__ __forceinline__ void compute_chunk(int chunk, int iteration, int warp) {
    const bool values = IsForward || (Backwards && work_.job.values);
    const bool keys = !IsForward && (!Backwards || work_.job.keys);
    const int top = top_of(chunk, warp);
    RowTile<C>& row_tile = shared().row_tiles[opaque(warp)];
    const auto release_operand = [&] { shared().operand_pipeline.consumer_release(chunk); };
    const auto release_stage = [&] { shared().chunk_pipeline.consumer_release(iteration); };
    Fragment targets[C::kSliceFrags];
    const auto read_row_tile = [&] {
      cp_async_wait<1>();  // all but the latest stage
      __syncwarp();
      load_fragments(targets, row_tile, 0);
      __syncwarp();
    };

    const ChunkStage<C>& stage = shared().chunk(iteration);
    shared().chunk_pipeline.consumer_wait(iteration);
    shared().operand_pipeline.consumer_wait(chunk);
    if (!values) {
      read_row_tile();
    } else if constexpr (IsForward || Backwards) {
      OutputTile<C, Backwards> tile(params_, stage, shared().last_column, top);
      tile.compute(shared().operand, [&] {
        if (!keys) {
          release_operand();
        }
      });
      if constexpr (!IsForward) {
        read_row_tile();  // before it becomes the staging
      }
      if (!keys) {
        release_stage();
      }
      tile.epilogue(work_, chunk, row_tile);
    }
    if constexpr (!IsForward) {
      if (keys) {
        load_row_tile(chunk + 1, warp);
        KeyGradientTile<C, Backwards> tile(params_, stage, targets, top);
        tile.add_inter_chunk(shared().operand);
        release_operand();
        tile.add_intra_chunk();
        release_stage();
        tile.epilogue(work_, chunk);
      }
    }
  }

  const Params& params_;
  const WorkTile<C, Backwards> work_;
};

// Both kernels end with a PDL wait, so that they cannot complete before the one ahead of them.

template <class C>
__global__ void __launch_bounds__(kMainThreads, 1)
    chunk_forward(const __grid_constant__ Params params) {
  if (params.pass == Pass::kPartialStates) {
    pdl_launch_dependents();
  }
  ChunkKernel<C, true, false>(params, {kOfKeys, true, false}).run();
  pdl_wait();
}

/// The grid is (groups x head slices, jobs).
template <class C>
__global__ void __launch_bounds__(kMainThreads, 1)
    chunk_backward(const __grid_constant__ Params params) {
  if (params.pass == Pass::kPartialStates || params.slices > 1) {
    pdl_launch_dependents();
  }
  if (const Job job = params.jobs[blockIdx.y]; job.state == kOfKeys) {
    ChunkKernel<C, false, false>(params, {kOfKeys, false, true}).run();
  } else {
    ChunkKernel<C, false, true>(params, job).run();
  }
  pdl_wait();
}

}  // namespace longwave::based
