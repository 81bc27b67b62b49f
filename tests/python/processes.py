"""Worker processes that start once, and form a fresh process group for each job."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=60)


class Processes:
    def __init__(self, count):
        # A fork server imports PyTorch once for all workers. With a GPU they are spawned, because
        # an import may initialise CUDA, which does not survive a fork.
        context = multiprocessing.get_context(
            "spawn" if torch.cuda.is_available() else "forkserver"
        )
        context.set_forkserver_preload(
            ["longwave", "pytest", "torch._dynamo", "torch._functorch.aot_autograd"]
        )
        self.pool = context.Pool(count, initializer=_prepare)

    def run(self, function, arguments, backend="gloo"):
        """The results of `function(*arguments[rank])`, in a world of `len(arguments)` ranks."""
        size = len(arguments)
        with tempfile.TemporaryDirectory() as folder:
            # A worker waits in the rendezvous, so it cannot take two ranks. Plain pickles copy
            # tensors, which the pool's own would share between the processes.
            jobs = [
                (f"file://{folder}/store", backend, rank, size, pickle.dumps((function, own)))
                for rank, own in enumerate(arguments)
            ]
            pending = [self.pool.apply_async(_run_rank, job) for job in jobs]
            outcomes = [job.get(2 * TIMEOUT.total_seconds()) for job in pending]
        failures = [f"rank {rank}: {error}" for rank, (_, error) in enumerate(outcomes) if error]
        assert not failures, "\n".join(failures)
        return [pickle.loads(result) for result, _ in outcomes]

    def close(self):
        self.pool.terminate()
        self.pool.join()


def _prepare():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)  # for NaN in new tensors


def _run_rank(store, backend, rank, size, job):
    """Returns (result, error). A rank that fails leaves the group, which ends the others' waits."""
    try:
        function, arguments = pickle.loads(job)
        dist.init_process_group(backend, store, TIMEOUT, world_size=size, rank=rank)
        result = pickle.dumps(function(*arguments))
        dist.barrier()
        return result, None
    except Exception:
        return None, traceback.format_exc()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
