import gc
import os

# Spinning threads make small tensor operations several times slower on a machine that is busy.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
import torch.distributed as dist


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a CUDA device, and is skipped without one")
    config.addinivalue_line("markers", "sanitizer: small GPU cases to run under compute-sanitizer")


def pytest_collection_finish():
    """Imports leave millions of objects, which every full garbage collection would visit."""
    gc.freeze()


def pytest_runtest_setup(item):
    if "gpu" in item.keywords and not torch.cuda.is_available():
        pytest.skip("no GPU was found")


@pytest.fixture(scope="session", autouse=True)
def poisoned_allocations():
    """Deterministic mode fills new outputs with NaN, and workspaces with 0xFF, which is NaN too."""
    torch.use_deterministic_algorithms(True, warn_only=True)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def group_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
