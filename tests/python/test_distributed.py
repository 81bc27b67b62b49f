"""`longwave.distributed` over gloo. With CUDA tensors, all ranks share one GPU."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from comba_cases import every_dtype, every_read
from distributed_cases import Case, Problem, based, comba, video
from processes import Processes
from reference import inputs
from reference.accuracy import VIDEO_LIMITS, assert_accurate
from torch.utils.checkpoint import checkpoint

import longwave.distributed

LENGTHS = [70, 33, 90]
COUNTS = [[2, 1], [1, 0], [1, 3]]
SAMPLES = {
    "comba": partial(comba, LENGTHS),
    "based": partial(based, LENGTHS),
    "video": partial(video, COUNTS),
}

every_sample = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
both_scans = pytest.mark.parametrize("scan", [comba, based])


@pytest.fixture(scope="module")
def processes():
    processes = Processes(3)
    yield processes
    processes.close()


def run(processes, case, solve=Problem.solve, backend="gloo"):
    return processes.run(solve, [(shard,) for shard in case.shards], backend)


def check(processes, case, solve=Problem.solve, backend="gloo"):
    case.verify(run(processes, case, solve, backend))


def changed(case, **arguments):
    """The case with other values for arguments that all ranks share."""
    problems = [replace(x, arguments=x.arguments | arguments) for x in (case.whole, *case.shards)]
    return Case(problems[0], problems[1:])


# Comba and Based


@both_scans
@every_dtype
@pytest.mark.parametrize("lengths", [[64, 64], [129, 1], LENGTHS], ids=str)
def test_shards(lengths, dtype, scan, processes, device):
    check(processes, scan(lengths, device, dtype))


@both_scans
@pytest.mark.parametrize("states", [False, True], ids=["", "states"])
@pytest.mark.parametrize("lengths", [[0, 70], [70, 0], [40, 0, 50], [0, 0, 30]], ids=str)
def test_empty_shards(lengths, states, scan, processes, device):
    options = {} if states else {"initial_state": None, "output_final_state": False}
    check(processes, scan(lengths, device, **options))


@both_scans
def test_without_tokens_the_state_and_its_gradient_are_handed_on(scan, processes, device):
    case = scan([0, 0], device)
    got = case.join(run(processes, case))
    assert torch.equal(got["final_state"], case.whole.arguments["initial_state"])
    want = case.whole.d_outputs["final_state"]
    torch.testing.assert_close(got["d_initial_state"].float(), want.float())


@both_scans
def test_an_empty_batch(scan, processes):
    case = scan([5, 3], "cpu", sizes=(0, 2, 16, 8))
    assert case.join(run(processes, case))["d_v"].shape == (0, 8, 2, 8)


@every_read
@pytest.mark.parametrize("options", [{"p": None}, {"l2norm": True, "scale": -0.3}], ids=str)
def test_comba_options_with_grouped_heads(options, read, processes, device):
    sizes = (1, 2, 64, 32)
    check(processes, comba(LENGTHS, device, sizes=sizes, groups=2, read=read, **options))


@pytest.mark.parametrize("sizes", [(24, 10), (128, 128), (256, 512)], ids=str)
def test_comba_head_sizes(sizes, processes, device):
    check(processes, comba([30, 20, 25], device, sizes=(1, 1, *sizes)))


@every_read
def test_a_gate_that_wipes_the_state_at_the_start_of_a_shard(read, processes, device):
    case = comba(LENGTHS, device, torch.float32, read=read)
    case.shards[1].arguments["g"][:, 0] = -torch.inf  # a view of the whole
    check(processes, case)


def test_a_large_state_in_fp16(processes, device):
    case = comba(LENGTHS, device, torch.float16)
    check(processes, changed(case, initial_state=100 * case.whole.arguments["initial_state"]))


@pytest.mark.parametrize("key_dim", [5, 32])
@pytest.mark.parametrize("options", [{"scale": 1.0}, {"use_norm": False}], ids=str)
def test_based_options(options, key_dim, processes, device):
    check(processes, based(LENGTHS, device, sizes=(1, 2, key_dim, 24), **options))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scan", "sizes"), [(comba, (1, 2, 128, 128)), (based, (1, 2, 16, 64))], ids=["comba", "based"]
)
def test_shards_that_the_kernels_split_again(scan, sizes, processes, dtype):
    check(processes, scan([2100, 100, 1500], "cuda", dtype, sizes))


def in_two_calls(problem):
    """The first call gets rank 0's tokens, and hands its final state to the second."""

    def chained(call, initial_state, **arguments):
        split = arguments["q"].shape[1] if dist.get_rank() == 0 else 0
        outputs, state = [], initial_state
        for part in (slice(split), slice(split, None)):
            tokens = {name: x[:, part] for name, x in arguments.items() if torch.is_tensor(x)}
            o, state = call(**arguments | tokens, initial_state=state)
            outputs.append(o)
        return torch.cat(outputs, dim=1), state

    return problem.solve(wrap=lambda call: partial(chained, call))


@both_scans
def test_gradients_pass_from_one_call_to_the_one_before(scan, processes, device):
    check(processes, scan(LENGTHS, device), in_two_calls)


@both_scans
def test_the_ranks_losses_use_different_outputs(scan, processes, device):
    check(processes, scan(LENGTHS, device).with_losses(["o"], ["final_state"], ["o"]))


# Video attention


@pytest.mark.parametrize(
    "counts",
    [[[2, 2], [2, 2]], [[0, 0], [3, 1]], [[0, 0], [0, 0]], COUNTS, [[1, 0], [0, 0], [4, 0]]],
    ids=str,
)
def test_sharded_frames(counts, processes, dtype, device):
    check(processes, video(counts, device, dtype))


def test_sharded_frames_in_fp32(processes):
    check(processes, video(COUNTS, "cpu", torch.float32, biased=True))


@pytest.mark.parametrize(
    "options", [{"biased": True}, {"return_lse": False, "scale": 0.05, "head_dim": 128}], ids=str
)
def test_video_options(options, processes, device):
    check(processes, video(COUNTS, device, **options))


@pytest.mark.parametrize("bias", [-200.0, 200.0])
def test_the_chunk_far_outweighs_the_frames_or_they_it(bias, processes, device):
    case = video([[2, 1], [0, 0], [1, 2]], device)

    def biased(problem):
        frame_bias = torch.full(problem.arguments["frame_table"].shape, bias, device=device)
        return Problem(problem.operator, problem.arguments | {"frame_bias": frame_bias})

    check(processes, Case(biased(case.whole), [biased(shard) for shard in case.shards]))


def test_a_rank_without_a_pool(processes, device):
    case = video([[0, 0], [3, 1]], device)
    first = case.shards[0].arguments
    first.update(k_cache=first["k_cache"][:, :0], v_cache=first["v_cache"][:, :0])
    results = run(processes, case)
    for name in ("d_k_cache", "d_v_cache"):
        results[0][name] = torch.zeros_like(results[1][name])
    case.verify(results)


def roll_out(chunks, frame_tokens):
    """The ranks take turns at keeping a chunk. Also returns what one cache of all chunks gives."""
    batch, _, heads, head_dim = chunks[0].shape
    options = {"capacity": 8, "dtype": chunks[0].dtype, "device": chunks[0].device}
    own, whole = (
        longwave.FrameCache(batch, frame_tokens, heads, head_dim, **options) for _ in range(2)
    )
    got, want = [], []
    for step, x in enumerate(chunks):
        frames = own.k_cache, own.v_cache, own.frame_table, own.cache_frames, frame_tokens
        got.append(longwave.distributed.causal_video_cache_attention(x / 8, x, x, *frames))
        want.append(whole.attend(x / 8, x, x))
        whole.append(x, x)
        if step % dist.get_world_size() == dist.get_rank():
            own.append(x, x)
    return torch.cat(got, dim=1), torch.cat(want, dim=1)


def test_a_frame_cache_on_each_rank(processes, device):
    chunks = inputs.Random(device, seed=0).normal(4, 1, 40, 2, 64, dtype=torch.bfloat16).unbind()
    for got, want in processes.run(roll_out, [(chunks, 20)] * 2):
        assert_accurate(got, want, 2 * VIDEO_LIMITS[torch.bfloat16])


def test_the_ranks_losses_use_o_or_lse(processes, device):
    check(processes, video(COUNTS, device).with_losses(["o"], ["lse"], ["o", "lse"]))


# All three


def in_a_subgroup(problem):
    """Rank 0 stays out, so that ranks in the group differ from those in the world."""
    group = dist.new_group([1, 2])
    return problem.solve(group=group) if dist.get_rank() > 0 else refusal(problem, group=group)


@pytest.mark.parametrize(
    ("make", "shards"), [(comba, [70, 50]), (based, [70, 50]), (video, COUNTS[:2])]
)
def test_a_subgroup(make, shards, processes, device):
    case = make(shards, device)
    outsider, *members = processes.run(in_a_subgroup, [(case.shards[i],) for i in (0, 0, 1)])
    case.verify(members)
    assert outsider.startswith("group: expected one that holds this process")


def in_every_mode(problem):
    with torch.autocast(problem.arguments["q"].device.type, torch.bfloat16):
        autocast = problem.solve()
    with torch.inference_mode():
        inference = replace(problem, d_outputs={}).solve()
    recomputed = problem.solve(wrap=lambda call: partial(checkpoint, call, use_reentrant=False))
    return problem.solve(), problem.solve(), autocast, inference, recomputed


@every_sample
def test_the_bits_repeat_under_autocast_inference_and_checkpointing(sample, processes, device):
    for first, *others in run(processes, sample(device), in_every_mode):
        for other in others:
            torch.testing.assert_close(other, {n: first[n] for n in other}, rtol=0, atol=0)


def compiled(problem):
    return problem.solve(wrap=partial(torch.compile, backend="aot_eager", fullgraph=True))


@pytest.mark.parametrize(
    ("make", "shards"), [(comba, [20, 9]), (based, [20, 9]), (video, COUNTS[:2])]
)
def test_compiles_as_one_graph(make, shards, processes):
    """Without a final state, the first rank has no use for the exchange, but must still join it."""
    options = {} if make is video else {"initial_state": None, "output_final_state": False}
    check(processes, make(shards, "cpu", **options), compiled)


def count_bytes(problem):
    """The bytes that this rank puts into each collective, in order."""
    log = []

    def logged(name, position):
        collective = getattr(dist, name)

        def call(*args, **options):
            log.append((name, args[position].nbytes))
            return collective(*args, **options)

        return mock.patch.object(dist, name, call)

    with logged("all_gather", 1), logged("all_reduce", 0):
        problem.solve()
    return log


@pytest.mark.parametrize(
    ("name", "floats_a_head"),
    [
        ("comba", [("all_gather", 64 * 96), ("all_gather", 64 * 32), ("all_reduce", 64 * 32)]),
        ("based", [("all_gather", 153 * 65), ("all_reduce", 3 * 153 * 65)]),
        ("video", [("all_gather", 70), ("all_reduce", 70 * 64), ("all_reduce", 70 * 65)]),
    ],
)
def test_the_documented_bytes_are_exchanged(name, floats_a_head, processes):
    batch, heads = 2, 2
    want = [(collective, 4 * batch * heads * floats) for collective, floats in floats_a_head]
    assert run(processes, SAMPLES[name]("cpu"), count_bytes) == [want] * 3


def refusal(problem, **options):
    """The message of the ValueError, which must come before any collective."""
    with mock.patch.multiple(dist, all_gather=None, all_reduce=None):
        try:
            problem.solve(**options)
        except ValueError as error:
            return str(error)
    return "no error"


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("comba", "read", "never"),
        ("comba", "cu_seqlens", torch.tensor([0, 5])),
        ("comba", "initial_state", torch.zeros(1, 2, 64, 32)),
        ("comba", "initial_state", torch.zeros(2, 2, 64, 32, dtype=torch.float64)),
        ("based", "cu_seqlens", torch.tensor([0, 5])),
        ("based", "initial_state", torch.zeros(1, 2, 153, 65)),
        ("video", "frame_tokens", 7),
        ("video", "frame_bias", torch.zeros(2, 9)),
    ],
)
def test_every_rank_refuses_before_any_collective(name, argument, value, processes):
    for message in run(processes, changed(SAMPLES[name]("cpu"), **{argument: value}), refusal):
        assert message.startswith(f"{argument}: expected ")


def test_based_refuses_keys_too_wide_for_a_state(processes):
    case = based([5, 0], "cpu", sizes=(1, 1, 40, 8), initial_state=None, output_final_state=False)
    for message in run(processes, case, refusal):
        assert message.startswith("q: expected K of at most 32")


def differentiate_twice(problem):
    q = problem.arguments["q"].detach().requires_grad_()
    o, _ = getattr(longwave.distributed, problem.operator)(**problem.arguments | {"q": q})
    (d_q,) = torch.autograd.grad(o.float().square().sum(), q, create_graph=True)
    try:
        d_q.sum().backward()
    except NotImplementedError as error:
        return str(error)
    return "no error"


@every_sample
def test_second_derivatives_raise(sample, processes):
    for message in run(processes, sample("cpu"), differentiate_twice):
        assert "has no backward pass" in message


def without_synchronising(problem):
    problem.solve()  # NCCL starts at its first collective
    torch.cuda.set_sync_debug_mode("error")
    try:
        return problem.solve()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("make", "shards"), [(comba, [100]), (based, [100]), (video, [[3, 1]])])
def test_a_world_of_one_on_the_usual_back_end(make, shards, processes, device):
    solve, backend = (
        (without_synchronising, "nccl") if device == "cuda" else (Problem.solve, "gloo")
    )
    check(processes, make(shards, device), solve, backend)
