"""The gradients of `comba`, held to those of the float64 reference."""

from itertools import accumulate

import pytest
import reference
import torch
from comba_cases import LONG_MEMORY, every_dtype, every_read, packed, states_for
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from operators import COMBA, mapped, one_thread, tensors
from reference import inputs
from reference.accuracy import assert_accurate, relative_error
from reference.comba import by_chunk, by_token
from test_layouts import every_other_element, fused, head_major, misaligned
from torch.autograd import forward_ad
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

import longwave

KEYS = ["q", "k", "p"]
RANDOM = object()

every_p = pytest.mark.parametrize("has_p", [False, True], ids=["no p", "p"])
every_norm = pytest.mark.parametrize("l2norm", [False, True], ids=["", "l2norm"])


def gradients(comba, args, initial_state=None, d_o=RANDOM, d_state=RANDOM, **options):
    """By the name of the input. An output whose gradient is None stays out of the loss."""
    leaves = tensors(args) | ({} if initial_state is None else {"initial_state": initial_state})
    wide = comba is reference.comba
    leaves = {n: (x.double() if wide else x).detach().requires_grad_() for n, x in leaves.items()}
    o, state = comba(**{"p": None} | leaves, output_final_state=d_state is not None, **options)

    if d_o is RANDOM:
        d_o = inputs.Random(o.device.type, seed=3).normal(*o.shape, dtype=args.v.dtype)
    if d_state is RANDOM:
        d_state = inputs.Random(o.device.type, seed=4).normal(*state.shape) / 4
    used = [(x, d_x.to(x.dtype)) for x, d_x in [(o, d_o), (state, d_state)] if d_x is not None]
    outputs, d_outputs = zip(*used, strict=True)
    found = torch.autograd.grad(outputs, [*leaves.values()], d_outputs, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def ours(args, **options):
    return gradients(longwave.comba, args, **options)


@one_thread()
def exact(args, **options):
    return gradients(reference.comba, args, **options)


def assert_gradients_accurate(got, want, forward_limit=None):
    assert got.keys() == want.keys()
    forward_limit = forward_limit or COMBA.limits[got["v"].dtype]
    for name, x in got.items():
        limit = (5 if name == "g" else 2) * forward_limit
        if not want[name].any():
            assert not x.any(), f"d_{name} is not zero"
            continue
        error = relative_error(x, want[name])
        assert error <= limit, f"d_{name}: error {error:.2e}, limit {limit:.0e}"
        # The gradient of a gate is one number a token, so that of a short block can cancel.
        if name not in ("beta", "g"):
            pair = (y.transpose(1, 2) if name == "initial_state" else y for y in (x, want[name]))
            assert_accurate(*pair, limit)


def check(args, forward_limit=None, **options):
    """Starts from random states unless told otherwise. Returns the library's gradients."""
    options = {"initial_state": states_for(args)} | options
    got = ours(args, **options)
    assert_gradients_accurate(got, exact(args, **options), forward_limit)
    return got


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@every_read
def test_the_chunked_reference_has_the_gradients_of_the_recurrence(read):
    args = inputs.comba(1, 150, 2, 8, 5, memory=30, dtype=torch.float32)
    args.g[:, [0, 40, 41, 128]] = -torch.inf
    tokens = (x.transpose(1, 2) for x in (*args[:4], args.beta[..., None], args.g[..., None]))
    leaves = [x.double().requires_grad_() for x in (*tokens, states_for(args))]
    got, want = (
        torch.autograd.grad(sum(x.square().sum() for x in form(*leaves, read)), leaves)
        for form in (by_chunk, by_token)
    )
    torch.testing.assert_close(got, want, rtol=1e-8, atol=1e-8)


@every_dtype
@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 127, 128, 129, 257])
def test_lengths(length, dtype, device):
    check(inputs.comba(2, length, 2, 64, 64, memory=50, dtype=dtype, device=device))


@every_dtype
@pytest.mark.parametrize(
    "sizes",
    [(24, 16), (33, 61), (64, 192), (100, 60), (128, 128), (128, 512), (129, 64), (256, 512)],
    ids=str,
)
def test_head_sizes(sizes, dtype, device):
    check(inputs.comba(1, 140, 1, *sizes, memory=100, dtype=dtype, device=device))


@every_dtype
@every_read
@every_norm
@every_p
@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
def test_options_combine_with_grouped_heads(is_packed, has_p, l2norm, read, dtype, device):
    args = inputs.comba(1, 150, 2, 64, 32, values_per_key=3, dtype=dtype, device=device)
    args = args._replace(k=3 * args.k, p=args.p / 4) if l2norm else args
    options = packed(args, [0, 70, 70, 150]) if is_packed else {}
    check(args if has_p else args._replace(p=None), read=read, l2norm=l2norm, **options)


@every_read
@every_p
@pytest.mark.parametrize("key_dim", [128, 256])
def test_options_with_wide_keys(key_dim, has_p, read, device):
    args = inputs.comba(1, 140, 1, key_dim, 128, values_per_key=2, memory=50, device=device)
    args = args if has_p else args._replace(p=None)
    check(args, read=read, l2norm=True, scale=-0.3, **packed(args, [0, 70, 140]))


@every_dtype
@pytest.mark.parametrize("d_state", [None, RANDOM], ids=["no final state", "final state"])
def test_without_an_initial_state(d_state, dtype, device):
    check(COMBA.sample(130, dtype=dtype, device=device), initial_state=None, d_state=d_state)


@every_dtype
def test_a_loss_on_the_final_state_alone(dtype, device):
    assert not check(COMBA.sample(130, dtype=dtype, device=device), d_o=None)["q"].any()


def test_a_final_state_that_the_loss_ignores(device):
    args = mapped(COMBA.sample(70, device=device), torch.Tensor.requires_grad_)
    o, _ = longwave.comba(**args._asdict(), output_final_state=True)
    got = dict(zip(args._fields, torch.autograd.grad(o, args, args.v), strict=True))
    assert_gradients_accurate(got, exact(args, d_o=args.v, d_state=None))


@pytest.mark.parametrize("name", [*inputs.CombaInputs._fields, "initial_state"])
def test_one_input_alone_asks_for_a_gradient(name, device):
    args = COMBA.sample(70, device=device)
    named = args._asdict() | {"initial_state": states_for(args)}
    want = ours(args, initial_state=named["initial_state"], d_o=args.v, d_state=None)[name]
    named[name] = leaf = named[name].clone().requires_grad_()
    longwave.comba(**named)[0].backward(args.v)
    assert_same_bits(leaf.grad, want)


@every_read
def test_strong_gates_which_tell_the_read_orders_apart(read, dtype, device):
    check(inputs.comba(1, 150, 2, 32, 64, memory=1, dtype=dtype, device=device), read=read)


@every_dtype
@every_read
@every_norm
@pytest.mark.parametrize("log_gate", [-8.0, -16.0])
def test_the_gradient_of_gates_that_forget_at_once(log_gate, l2norm, read, dtype, device):
    """It has the size of exp(g), far under the rounding errors of the other gradients."""
    args = inputs.comba(1, 150, 1, 64, 64, values_per_key=2, dtype=dtype, device=device)
    args.g.add_(log_gate)
    options = {"read": read, "l2norm": l2norm, "initial_state": states_for(args)}
    got, want = ours(args, **options), exact(args, **options)
    assert relative_error(got["g"], want["g"]) <= 2 * COMBA.limits[dtype]


def test_gates_that_never_forget(dtype, device):
    args = inputs.comba(1, 300, 2, 64, 64, dtype=dtype, device=device)
    args.g.zero_()
    check(args)


@every_dtype
@every_read
@pytest.mark.parametrize("log_gate", [0.0, -27.0, -torch.inf])
def test_extreme_gates_at_the_ends_and_in_the_middle_of_chunks(log_gate, read, dtype, device):
    args = inputs.comba(1, 210, 2, 64, 64, memory=30, dtype=dtype, device=device)
    args.g[:, [37, 90, 91, 127, 192, 209]] = log_gate
    check(args, read=read)


@every_read
def test_a_gate_of_minus_infinity_has_no_gradient_in_fp32(read, device):
    args = COMBA.sample(70, dtype=torch.float32, device=device)
    args.g.fill_(-torch.inf)
    assert not check(args, read=read)["g"].any()


@every_dtype
@every_read
@pytest.mark.parametrize("beta", [0.0, 1e-6])
def test_tokens_that_write_little_or_nothing(beta, read, dtype, device):
    args = COMBA.sample(150, dtype=dtype, device=device)
    args.beta[:, ::3] = args.beta[:, 60:70] = beta
    check(args, read=read)


@pytest.mark.parametrize("beta", [0.0, 1e-6])
def test_no_token_writes_much(beta, device):
    args = COMBA.sample(130, device=device)
    args.beta.fill_(beta)
    check(args)


def test_steps_near_two(dtype, device):
    """Each step is nearly a reflection, so the limit is the wider one of the forward pass."""
    args = inputs.comba(1, 200, 1, 128, 128, memory=LONG_MEMORY, dtype=dtype, device=device)
    check(args._replace(p=None, beta=torch.full_like(args.beta, 1.98)), forward_limit=3e-2)


@pytest.mark.parametrize(
    ("dtype", "beta", "limit"),
    [(torch.bfloat16, 0.8, 6e-2), (torch.float16, 1.5, 4e-2), (torch.float32, 1.9, 1e-4)],
    ids=str,
)
def test_a_repeated_key(dtype, beta, limit, device):
    """A chunk's inverse is then ill-conditioned. That shows where it is rounded to 16 bits, which
    the CPU does not do, and in the gradients of v, p and beta, not in that of g."""
    args = inputs.comba(1, 200, 1, 128, 128, memory=LONG_MEMORY, dtype=dtype, device=device)
    k = normalize(args.k[:, :1].float() + args.k.float() / 20, dim=-1).to(dtype)
    args = args._replace(k=k, p=k, beta=torch.full_like(args.beta, beta))
    got, want = (f(args, initial_state=states_for(args)) for f in (ours, exact))
    assert_gradients_accurate(got, want, limit if device == "cuda" else None)
    assert relative_error(got["g"], want["g"]) <= 2 * COMBA.limits[dtype]


@pytest.mark.parametrize("wide", [[], ["beta"], ["g"], ["beta", "g"]], ids=str)
def test_either_gate_may_have_16_bits(wide, dtype, device):
    args = mapped(COMBA.sample(130, dtype=dtype, device=device), lambda x: x.to(dtype))
    check(args._replace(**{name: getattr(args, name).float() for name in wide}))


@every_dtype
@every_p
def test_l2norm_of_rows_of_zeros(has_p, dtype, device):
    args = inputs.comba(1, 130, 2, 64, 16, memory=50, dtype=dtype, device=device)
    args.q[:, [3, 64]] = args.k[:, [0, 7, 64]] = args.p[:, [7, 9, 64]] = 0
    args = args if has_p else args._replace(p=None)
    options = {"l2norm": True, "initial_state": states_for(args)}
    got, want = ours(args, **options), exact(args, **options)
    assert_gradients_accurate(got, want)
    # The gradients of those rows are a thousand times larger, and hide the others.
    for name in got.keys() & KEYS:
        others = getattr(args, name).any(-1, keepdim=True)
        assert_accurate(got[name] * others, want[name] * others, 2 * COMBA.limits[dtype])


@pytest.mark.parametrize("norm", [1e-2, 1e2])
def test_l2norm_of_small_and_large_rows(norm, dtype, device):
    args = COMBA.sample(130, dtype=dtype, device=device)
    check(mapped(args, lambda x: norm * x, KEYS), l2norm=True)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("bounds", [[0, 0, 1, 66, 66, 200], [0, 64, 128, 191, 200, 200]], ids=str)
def test_packed_sequences(bounds, index_type, dtype, device):
    args = inputs.comba(1, 200, 2, 64, 64, memory=100, dtype=dtype, device=device)
    check(args, **packed(args, bounds, index_type))


@every_dtype
@every_norm
def test_nan_in_the_neighbouring_sequences_stays_there(l2norm, dtype, device):
    args = inputs.comba(1, 200, 2, 64, 64, memory=100, dtype=dtype, device=device)
    options = packed(args, [0, 50, 140, 200]) | {"l2norm": l2norm}
    options |= {"d_o": args.v.flip(1), "d_state": options["initial_state"].flip(0)}
    want = exact(args, **options)
    for x in (*args, options["d_o"]):
        x[:, :50] = x[:, 140:] = torch.nan
    options["initial_state"][::2] = options["d_state"][::2] = torch.nan

    def middle(named):
        return {n: x[1:2] if n == "initial_state" else x[:, 50:140] for n, x in named.items()}

    assert_gradients_accurate(middle(ours(args, **options)), middle(want))


@every_dtype
@pytest.mark.parametrize("bounds", [[0, 64], [0, 5, 70]], ids=str)
def test_gradients_past_the_last_sequence_are_zero(bounds, dtype, device):
    args = inputs.comba(1, 150, 2, 32, 20, values_per_key=2, dtype=dtype, device=device)
    options = packed(args, bounds) | {"d_o": args.v.flip(1), "l2norm": True}
    want = exact(args, **options)
    for x in (*args, options["d_o"]):
        x[:, bounds[-1] :] = torch.nan
    got = ours(args, **options)
    assert_gradients_accurate(got, want)
    assert not any(got[name][:, bounds[-1] :].any() for name in args._fields)


@pytest.mark.parametrize("bounds", [[0], [0, 0]], ids=str)
def test_packing_no_token_at_all(bounds, device):
    args = inputs.comba(1, 70, 2, 32, 32, device=device)
    assert not any(x.any() for x in ours(args, d_state=None, **packed(args, bounds)).values())


@every_dtype
@pytest.mark.parametrize(
    ("length", "bounds"), [(0, None), (0, [0, 0, 0]), (70, [0, 0, 70])], ids=str
)
def test_an_empty_sequence_hands_the_gradient_of_its_state_on(length, bounds, dtype, device):
    args = inputs.comba(1, length, 2, 33, 20, dtype=dtype, device=device)
    options = packed(args, bounds) if bounds else {"initial_state": states_for(args)}
    d_state = 3 * options["initial_state"]
    assert_same_bits(ours(args, d_state=d_state, **options)["initial_state"][0], d_state[0])
    assert not ours(args, d_state=None, **options)["initial_state"][0].any()


@pytest.mark.parametrize(
    ("batch", "heads", "values_per_key", "value_dim"),
    [(0, 2, 1, 16), (2, 0, 1, 16), (2, 2, 0, 16), (2, 2, 1, 0)],
    ids=["B = 0", "H = 0", "HV = 0", "V = 0"],
)
def test_an_empty_output_has_gradients_of_zero(batch, heads, values_per_key, value_dim, device):
    args = inputs.comba(
        batch, 9, heads, 32, value_dim, values_per_key=values_per_key, device=device
    )
    got = ours(args, initial_state=states_for(args), l2norm=True)
    assert not any(x.any() for x in got.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("layout", [fused, every_other_element, misaligned, head_major])
def test_views_of_inputs_states_and_gradients(layout, dtype, device):
    args = COMBA.sample(70, dtype=dtype, device=device)
    state = states_for(args)
    views = {"initial_state": state, "d_o": args.v.flip(1), "d_state": state.flip(0)}
    check(mapped(args, layout), **{name: layout(x) for name, x in views.items()})


@pytest.mark.parametrize("shape", [(), (64,), (2, 1)], ids=str)
def test_broadcast_gradients(shape, device):
    args, random = COMBA.sample(70, device=device), inputs.Random(device, seed=5)
    d_o = random.normal(*shape, dtype=args.v.dtype).expand_as(args.v)
    check(args, d_o=d_o, d_state=random.normal(64, 1).expand(2, 2, 64, 64))


@every_dtype
def test_the_same_inputs_give_the_same_bits_and_are_left_untouched(dtype, device):
    args = inputs.comba(2, 150, 1, 64, 192, values_per_key=2, dtype=dtype, device=device)
    options = {"initial_state": states_for(args), "d_o": args.v, "d_state": states_for(args)}
    before = [x.clone() for x in (*args, *options.values())]
    first = ours(args, l2norm=True, **options)
    for _ in range(2):
        assert_same_bits(ours(args, l2norm=True, **options), first)
    assert_same_bits([*args, *options.values()], before)


def test_only_the_inputs_are_kept_between_the_passes(device):
    args = mapped(inputs.comba(1, 130, 2, 64, 64, device=device), torch.Tensor.requires_grad_)
    options, saved = packed(args, [0, 30, 130]), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        longwave.comba(**args._asdict(), output_final_state=True, l2norm=True, **options)
    assert {x.data_ptr() for x in saved} == {x.data_ptr() for x in (*args, *options.values())}


@pytest.mark.parametrize("every_option", [False, True])
def test_compiles_as_one_graph_for_any_length(every_option, device):
    torch.compiler.reset()
    compiled = torch.compile(longwave.comba, fullgraph=True, dynamic=True, backend="aot_eager")
    for bounds in ([0, 5, 70], [0, 1, 64, 129]):
        args, options = inputs.comba(1, bounds[-1], 2, 64, 32, device=device), {"d_state": None}
        if every_option:
            args = args._replace(p=None)
            options = packed(args, bounds) | {"l2norm": True, "read": "before_decay", "scale": 0.3}
        assert_same_bits(gradients(compiled, args, **options), ours(args, **options))


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("roles", [["k", "p"], ["q", "k", "v", "p"]], ids=str)
def test_one_tensor_in_several_roles_gets_all_their_gradients(roles, compiles, device):
    args = COMBA.sample(70, dtype=torch.float32, device=device)
    x = args.k.requires_grad_()
    args = args._replace(**dict.fromkeys(roles, x))
    torch.compiler.reset()
    call = (
        torch.compile(COMBA.call, fullgraph=True, backend="aot_eager") if compiles else COMBA.call
    )
    got, want = (torch.autograd.grad(f(*args).sum(), x)[0] for f in (call, COMBA.reference))
    assert_accurate(got, want, 2 * COMBA.limits[x.dtype])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant, device):
    args = mapped(COMBA.sample(70, device=device), torch.Tensor.requires_grad_)
    want = torch.autograd.grad(COMBA.call(*args).sum(), args)
    checkpoint(COMBA.call, *args, use_reentrant=use_reentrant).sum().backward()
    assert_same_bits([x.grad for x in args], want)


def test_autocast_returns_gradients_in_the_dtype_of_the_inputs(dtype, device):
    args = COMBA.sample(70, dtype=dtype, device=device)
    want = ours(args, d_o=args.v)
    mixed = torch.autocast(device, dtype)(longwave.comba)
    got = gradients(mixed, mapped(args, torch.Tensor.float, COMBA.activations), d_o=args.v)
    assert_same_bits(got, {n: x.float() if n in COMBA.activations else x for n, x in want.items()})


def test_gradients_that_are_not_implemented_raise(device):
    q, *rest = COMBA.sample(8, device=device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        COMBA.call(forward_ad.make_dual(q, q), *rest)
    (d_q,) = torch.autograd.grad(COMBA.call(q.requires_grad_(), *rest).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        d_q.sum().backward()


def test_a_state_that_a_step_has_since_changed_is_refused(device):
    args = COMBA.sample(8, device=device)
    state = states_for(args)
    leaf = args._replace(q=args.q.clone().requires_grad_())
    o, _ = longwave.comba(**leaf._asdict(), initial_state=state)
    longwave.comba_step(**args._asdict(), state=state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        o.sum().backward()


@pytest.mark.parametrize("name", ["d_o", "d_final_state"])
@pytest.mark.parametrize("spoil", [torch.Tensor.half, lambda x: x[:1]], ids=["dtype", "shape"])
def test_a_gradient_that_does_not_fit_is_refused(spoil, name, device):
    args = COMBA.sample(8, device=device)
    named = {"d_o": args.v, "d_final_state": states_for(args)}
    named[name] = spoil(named[name])
    with pytest.raises((ValueError, RuntimeError), match=f"{name}: expected"):
        torch.ops.longwave.comba_backward(
            *args, None, False, False, None, None, *named.values(), False
        )


@pytest.mark.parametrize("name", ["comba", "comba_backward", "comba_step"])
@pytest.mark.parametrize("every_option", [False, True])
def test_opcheck(every_option, name, device):
    args = inputs.comba(1, 20, 2, 32, 16, values_per_key=2, device=device)
    args = args._replace(p=None) if every_option else args
    options = packed(args, [0, 5, 20]) if every_option else {}
    state, bounds = options.get("initial_state"), options.get("cu_seqlens")
    slots = torch.tensor([1], device=device) if every_option else None
    rest = {
        "comba": (state, every_option, bounds),
        "comba_backward": (state, bounds, args.v, state, every_option),
        "comba_step": (state if every_option else states_for(args), slots),
    }[name]
    operator = getattr(torch.ops.longwave, name).default
    verdicts = torch.library.opcheck(operator, (*args, None, every_option, every_option, *rest))
    assert set(verdicts.values()) == {"SUCCESS"}


@settings(
    derandomize=True, max_examples=15, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
@given(
    lengths=st.lists(st.integers(0, 100), min_size=1, max_size=3).filter(lambda x: sum(x) >= 16),
    sizes=st.tuples(st.integers(1, 2), st.integers(24, 160), st.integers(16, 100)),
    values_per_key=st.integers(1, 2),
    memory=st.sampled_from([2, 50, LONG_MEMORY]),
    element=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    read=st.sampled_from(["after_decay", "before_decay"]),
    l2norm=st.booleans(),
    has_p=st.booleans(),
)
def test_any_call_matches_the_reference(
    device, lengths, sizes, values_per_key, memory, element, read, l2norm, has_p
):
    made = {"values_per_key": values_per_key, "memory": memory, "dtype": element, "device": device}
    args = inputs.comba(1, sum(lengths), *sizes, **made)
    options = packed(args, [0, *accumulate(lengths)])
    check(args if has_p else args._replace(p=None), read=read, l2norm=l2norm, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_a_graph_of_both_passes_follows_the_bounds_on_the_device(dtype):
    args = inputs.comba(1, 600, 2, 64, 64, memory=100, dtype=dtype, device="cuda")
    options = packed(args, [0, 200, 400, 600]) | {"d_o": args.v, "d_state": states_for(args, 3)}
    ours(args, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = ours(args, **options)
    for contents in ([0, 0, 500, 501], [0, 7, 70, 600]):
        options["cu_seqlens"].copy_(torch.tensor(contents))
        graph.replay()
        assert_same_bits(got, ours(args, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize(
    "bounds", [[5, -7, 1 << 30, 3], [0, 200, 0, 200], [200, 130, 65, 0]], ids=str
)
@pytest.mark.parametrize("stretch", [1, 20], ids=["whole", "split"])
def test_garbage_bounds_leave_the_gpu_working(stretch, bounds, dtype):
    args = inputs.comba(1, 200 * stretch, 2, 64, 64, dtype=dtype, device="cuda")
    ours(args, **packed(args, [min(x * stretch, 1 << 30) for x in bounds]))
    check(args)
