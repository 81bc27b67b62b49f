"""Shards a problem over ranks, joins their results, and compares them with one process's."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import reference
import torch
from operators import one_thread
from reference import inputs
from reference.accuracy import BASED_LIMITS, COMBA_LIMITS, VIDEO_LIMITS, relative_error

import longwave
import longwave.distributed

VIDEO = "causal_video_cache_attention"
LIMITS = {"comba": COMBA_LIMITS, "based": BASED_LIMITS, VIDEO: VIDEO_LIMITS}
TOKENS = ("q", "k", "v", "p", "beta", "g")
FRAMES = ("q", "k_new", "v_new", "k_cache", "v_cache")


@dataclass(frozen=True)
class Problem:
    """A call, and the gradients of those of its outputs that are in the loss."""

    operator: str
    arguments: dict
    d_outputs: dict = field(default_factory=dict)

    def solve(self, library=longwave.distributed, wrap=lambda call: call, **options):
        """The outputs and gradients by name."""
        leaves = {
            name: (x.double() if library is reference else x).detach().requires_grad_()
            for name, x in self.arguments.items()
            if name in (*TOKENS, *FRAMES, "initial_state") and x is not None
        }
        returned = wrap(getattr(library, self.operator))(**self.arguments | leaves, **options)
        names = ("o", "lse" if self.operator == VIDEO else "final_state")
        pairs = zip(names, [returned] if torch.is_tensor(returned) else returned, strict=False)
        results = {name: x for name, x in pairs if x is not None}
        if self.d_outputs:
            outputs = [results[name] for name in self.d_outputs]
            d_outputs = [d_x.to(results[name].dtype) for name, d_x in self.d_outputs.items()]
            torch.autograd.backward(outputs, d_outputs)
            for name, x in leaves.items():
                results[f"d_{name}"] = torch.zeros_like(x) if x.grad is None else x.grad
        return {name: x.detach() for name, x in results.items()}


@dataclass(frozen=True)
class Case:
    whole: Problem
    shards: list

    def join(self, results):
        """What one process would have returned."""
        joined = {}
        for name in results[0]:
            parts = [result[name] for result in results]
            if self.whole.operator != VIDEO and name.removeprefix("d_") in ("o", *TOKENS):
                joined[name] = torch.cat(parts, dim=1)
            elif name.startswith("d_"):
                joined[name] = sum(x.double() for x in parts)
            else:
                assert all(torch.equal(x, parts[0]) for x in parts), f"the ranks' {name} differ"
                joined[name] = parts[0]
        return joined

    @one_thread()
    def verify(self, results):
        got, single = self.join(results), self.whole.solve(longwave)
        exact = self.whole.solve(reference)
        assert got.keys() == single.keys()
        forward_limit = LIMITS[self.whole.operator][single["o"].dtype]
        for name, x in got.items():
            assert x.shape == single[name].shape, name
            assert {(r[name].dtype, r[name].device) for r in results} == {
                (single[name].dtype, single[name].device)
            }, name
            limit = forward_limit * (5 if name == "d_g" else 2 if name.startswith("d_") else 1)
            assert_within(name, x, exact[name], limit)
            assert_within(name, x, single[name], 2 * limit)

    def with_losses(self, *losses):
        """Each rank's loss keeps only the named outputs. The gradients of the others become 0."""
        shards, zeroed = [], []
        for shard, names in zip(self.shards, losses, strict=True):
            shards.append(replace(shard, d_outputs={n: shard.d_outputs[n] for n in names}))
            zeroed.append({n: x * (n in names) for n, x in shard.d_outputs.items()})
        return Case(replace(self.whole, d_outputs=total(self.whole.operator, zeroed)), shards)


def assert_within(name, got, want, limit):
    if name == "lse":
        torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=limit)
    elif want.any():
        error = relative_error(got, want)
        assert error <= limit, f"{name}: error {error:.2e}, limit {limit:.0e}"
    else:
        assert not got.any(), f"{name} is not zero"


def total(operator, d_outputs):
    """The gradients of the whole call's outputs, from those of each rank's."""
    parts = {name: [own[name] for own in d_outputs] for name in d_outputs[0]}
    return {
        name: torch.cat(xs, 1) if name == "o" and operator != VIDEO else sum(x.double() for x in xs)
        for name, xs in parts.items()
    }


def make_case(operator, whole, shards, d_outputs):
    problems = [Problem(operator, *pair) for pair in zip(shards, d_outputs, strict=True)]
    return Case(Problem(operator, whole, total(operator, d_outputs)), problems)


def split_sequence(operator, args, lengths, options, state, d_state_scale):
    """Starts from `state` and asks for the final one, unless `options` say otherwise."""
    whole = args._asdict() | {"initial_state": state, "output_final_state": True} | options
    random = inputs.Random(args.v.device.type, seed=3)
    shards, d_outputs = [], []
    for first, end in pairwise([0, *accumulate(lengths)]):
        own = {name: whole[name][:, first:end] for name in TOKENS if whole.get(name) is not None}
        shards.append(whole | own)
        d_outputs.append({"o": random.normal(*own["v"].shape, dtype=args.v.dtype)})
        if whole["output_final_state"]:
            d_outputs[-1]["final_state"] = d_state_scale * random.normal(*state.shape)
    return make_case(operator, whole, shards, d_outputs)


def comba(lengths, device, dtype=torch.bfloat16, sizes=(2, 2, 64, 32), groups=1, **options):
    """The gates are slow, so that the first shard still counts in the last. Sizes: B, H, K, V."""
    batch, heads, key_dim, value_dim = sizes
    shape = (batch, sum(lengths), heads, key_dim, value_dim)
    args = inputs.comba(*shape, values_per_key=groups, memory=300, dtype=dtype, device=device)
    if options.get("l2norm"):
        args = args._replace(k=3 * args.k, p=args.p / 4)
    state = inputs.Random(device, seed=1).normal(batch, heads * groups, key_dim, value_dim)
    return split_sequence("comba", args, lengths, options, state, d_state_scale=1 / 4)


def based(lengths, device, dtype=torch.bfloat16, sizes=(2, 2, 16, 64), **options):
    batch, *head_sizes = sizes
    args = inputs.based(batch, sum(lengths), *head_sizes, dtype=dtype, device=device)
    earlier = inputs.based(batch, 20, *head_sizes, device=device, seed=7)
    state = reference.based(*earlier, output_final_state=True)[1].float()
    return split_sequence("based", args, lengths, options, state, d_state_scale=1 / 512)


def video(counts, device, dtype=torch.bfloat16, head_dim=64, biased=False, **options):
    """`counts[rank][request]` frames. A rank's pool is NaN but for the slots of its own frames."""
    counts = torch.tensor(counts, dtype=torch.int32, device=device)
    args = inputs.video(counts.sum(0).tolist(), 2, 35, 2, head_dim, dtype=dtype, device=device)
    whole = args._asdict() | {"return_lse": True} | options
    random = inputs.Random(device, seed=3)
    if biased:
        whole["frame_bias"] = 2 * random.normal(*args.frame_table.shape)
        whole["frame_bias"][:, 0] = -torch.inf

    shards, d_outputs = [], []
    for own_counts, firsts in zip(counts, counts.cumsum(0) - counts, strict=True):
        entries = firsts[:, None] + torch.arange(int(own_counts.max()), device=device)
        entries = entries.clamp(max=args.frame_table.shape[1] - 1)
        own = {n: whole[n].gather(1, entries) for n in ("frame_table", "frame_bias") if n in whole}
        for name in ("k_cache", "v_cache"):
            own[name] = torch.full_like(whole[name], torch.nan)
            for request, count in enumerate(own_counts.tolist()):
                slots = own["frame_table"][request, :count]
                own[name][request, slots] = whole[name][request, slots]
        shards.append(whole | own | {"cache_frames": own_counts})
        d_outputs.append({"o": random.normal(*args.q.shape, dtype=dtype)})
        if whole["return_lse"]:
            d_outputs[-1]["lse"] = random.normal(*args.q.shape[:3]).mT
    return make_case(VIDEO, whole, shards, d_outputs)
