import pytest
import torch
from comba_cases import LONG_MEMORY
from operators import COMBA, mapped, tensors
from reference import inputs
from reference.accuracy import assert_accurate
from torch.nn.functional import normalize


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 127, 128, 129, 333])
def test_lengths(length, dtype, device):
    COMBA.check(inputs.comba(2, length, 2, 128, 128, memory=50, dtype=dtype, device=device))


@pytest.mark.parametrize(
    ("key_dim", "value_dim"),
    [(64, 64), (64, 128), (128, 64), (9, 3), (32, 16), (60, 60), (65, 129), (100, 192), (128, 512)],
)
def test_head_sizes(key_dim, value_dim, dtype, device):
    COMBA.check(inputs.comba(1, 170, 2, key_dim, value_dim, memory=50, dtype=dtype, device=device))


@pytest.mark.parametrize(("key_dim", "value_dim"), [(1, 1), (129, 64), (256, 512)])
def test_fp32_and_every_key_size(key_dim, value_dim, device):
    COMBA.check(inputs.comba(1, 70, 1, key_dim, value_dim, dtype=torch.float32, device=device))


@pytest.mark.parametrize("values_per_key", [2, 3])
def test_value_heads_share_a_key_head(values_per_key, device):
    COMBA.check(inputs.comba(2, 130, 2, 64, 128, values_per_key=values_per_key, device=device))


@pytest.mark.parametrize("wide", [[], ["beta"], ["g"], ["beta", "g"]], ids=str)
def test_either_gate_may_be_fp32(wide, dtype, device):
    args = mapped(COMBA.sample(130, dtype=dtype, device=device), lambda x: x.to(dtype))
    COMBA.check(args._replace(**{name: getattr(args, name).float() for name in wide}))


def test_a_read_key_unrelated_to_the_write_key(dtype, device):
    args = inputs.comba(1, 200, 2, 128, 128, dtype=dtype, device=device)
    COMBA.check(args._replace(p=args.p.flip(1)))


def test_one_tensor_as_both_keys(device):
    args = inputs.comba(1, 200, 2, 128, 128, memory=LONG_MEMORY, device=device)
    COMBA.check(args._replace(p=args.k))


def test_the_state_is_read_after_it_decays(device):
    """With one key and full steps, each token replaces what the decayed state holds for it."""
    args = COMBA.sample(130, device=device)
    key = torch.zeros_like(args.k)
    key[..., 0] = 1
    beta, g = torch.ones_like(args.beta), torch.full_like(args.g, -1)
    o = COMBA.call(key, key, args.v, key, beta, g, scale=1.0)
    assert_accurate(o, args.v, COMBA.limits[o.dtype])


def test_slow_gates(dtype, device):
    COMBA.check(inputs.comba(1, 700, 2, 128, 128, memory=LONG_MEMORY, dtype=dtype, device=device))


@pytest.mark.parametrize("log_gate", [0.0, -2.0, -27.0, -torch.inf])
def test_constant_gates(log_gate, device):
    args = inputs.comba(1, 200, 2, 128, 128, device=device)
    args.g.fill_(log_gate)
    COMBA.check(args)


@pytest.mark.parametrize("log_gate", [0.0, -27.0, -1e30, -torch.inf])
def test_extreme_gates_at_the_ends_and_in_the_middle_of_chunks(log_gate, dtype, device):
    args = inputs.comba(1, 260, 2, 128, 128, memory=30, dtype=dtype, device=device)
    args.g[:, [0, 37, 90, 91, 127, 192]] = log_gate
    COMBA.check(args)


@pytest.mark.parametrize(
    ("dtype", "beta", "limit"),
    [(torch.bfloat16, 0.8, 6e-2), (torch.bfloat16, 1.0, 6e-2), (torch.float16, 1.5, 4e-2)],
)
def test_a_repeated_key(dtype, beta, limit, device):
    """The triangular system of a chunk is ill-conditioned, and a power series for it diverges."""
    args = inputs.comba(1, 300, 2, 128, 128, memory=LONG_MEMORY, dtype=dtype, device=device)
    k = normalize(args.k[:, :1].float() + args.k.float() / 20, dim=-1).to(dtype)
    COMBA.check(args._replace(k=k, p=k, beta=torch.full_like(args.beta, beta)), limit)


def test_steps_near_two(dtype, device):
    """Each step is nearly a reflection, so rounding errors are carried on and never damped."""
    args = inputs.comba(1, 400, 2, 128, 128, memory=LONG_MEMORY, dtype=dtype, device=device)
    COMBA.check(args._replace(p=args.k, beta=torch.full_like(args.beta, 1.98)), limit=3e-2)


@pytest.mark.parametrize("length", [1, 70, 128])
def test_nan_in_the_neighbouring_rows_stays_there(length, device):
    args = inputs.comba(3, length, 2, 128, 128, device=device)
    want = COMBA.reference(*args)
    for x in tensors(args).values():
        x[::2] = torch.nan
    o = COMBA.call(*args)
    assert_accurate(o[1:2], want[1:2], COMBA.limits[o.dtype])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        (1, 600, 1, 128, 128),
        (2, 600, 24, 128, 128),
        (3, 600, 32, 128, 128),
        (5, 333, 60, 128, 128),
        (5, 333, 60, 64, 64),
        (3, 200, 48, 64, 320),
    ],
    ids=str,
)
def test_from_one_head_to_more_than_the_gpu_has_multiprocessors(shape, dtype):
    COMBA.check(inputs.comba(*shape, memory=200, dtype=dtype, device="cuda"))


@pytest.mark.gpu
def test_more_heads_than_a_grid_axis_holds():
    COMBA.check(inputs.comba(1100, 3, 64, 16, 16, device="cuda"))


@pytest.mark.gpu
def test_small_steps_are_remembered_for_thousands_of_tokens():
    args = inputs.comba(1, 4100, 2, 128, 128, memory=LONG_MEMORY, device="cuda")
    COMBA.check(args._replace(beta=args.beta / 50))
