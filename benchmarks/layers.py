"""One Gated DeltaNet layer of Qwen3.5-35B-A3B's sizes as transformers calls it, and its parts.

A layer's peers are its own projections, which it cannot beat, and transformers' forward pass, which
calls flash-linear-attention where that is installed.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import reference
import torch
from reference.accuracy import ROUNDING_LIMITS
from reference.inputs import Random
from torch import Tensor

import longwave
from benchmarks import timing
from benchmarks.contenders import Cases, Contender, gradients, random_like
from benchmarks.serving import DEVICE, DTYPE, HEAD_DIM, KEY_HEADS, VALUE_HEADS

HIDDEN, TOKENS = 2048, 8192
SHAPES = [(1, 8192), (8, 2048)]  # B, T
DECODE_BATCHES = [1, 256]
CHECKED_TOKENS = 64
LAYER_LIMIT = 2e-2  # between two layers that each round to bf16 several times
KINDS = {"Qwen3_5": "Qwen3_5TextConfig", "Qwen3Next": "Qwen3NextConfig"}


def checked(x: Tensor) -> Tensor:
    return x[:1, :CHECKED_TOKENS].flatten(2)[:, :, None]


def parts(_peers: bool) -> Cases:
    normal = partial(Random(DEVICE, seed=0).normal, dtype=DTYPE)
    channels = (2 * KEY_HEADS + VALUE_HEADS) * HEAD_DIM
    conv = [normal(1, TOKENS, channels), normal(channels, 4)]
    norm = [*normal(2, 1, TOKENS, VALUE_HEADS, HEAD_DIM), normal(HEAD_DIM)]
    channel_major = [conv[0].mT.contiguous().mT, conv[1]]
    # The passes over a tensor of tokens, forward and in training.
    for label, name, args, passes in [
        ("short_conv", "short_conv", conv, (2, 5)),
        ("gated_rms_norm", "gated_rms_norm", norm, (3, 8)),
        ("copy and short_conv", "short_conv", channel_major, (4, None)),
    ]:
        ours, exact, d_y = getattr(longwave, name), getattr(reference, name), random_like(args[0])
        limit, size = ROUNDING_LIMITS[DTYPE], args[0].nbytes
        call, want = partial(ours, *args), checked(exact(*args))
        yield label, [Contender("longwave", call, want, limit, 0, passes[0] * size, checked)]
        if passes[1]:
            call, want = (
                partial(gradients, ours, args, d_y),
                checked(gradients(exact, args, d_y)[0]),
            )
            step = Contender("longwave", call, want, 2 * limit, 0, passes[1] * size)
            yield f"{label}, training", [replace(step, checked=lambda d: checked(d[0]))]


class Layers:
    """The same weights twice."""

    def __init__(self, kind: str) -> None:
        self.transformers = import_module("transformers")
        self.config = getattr(self.transformers, KINDS[kind])(
            hidden_size=HIDDEN,
            linear_num_key_heads=KEY_HEADS,
            linear_num_value_heads=VALUE_HEADS,
            layer_types=["linear_attention"],
            num_hidden_layers=1,
            mlp_only_layers=[0],
            intermediate_size=8,
            vocab_size=8,
        )
        torch.manual_seed(0)
        with torch.device(DEVICE):
            model = getattr(self.transformers, f"{kind}ForCausalLM")(self.config).to(DTYPE)
        self.plain = model.model.layers[0].linear_attn.requires_grad_(False)
        self.fast = copy.deepcopy(self.plain)
        longwave.compat.accelerate(self.fast)

    def projections(self, x: Tensor, inner: Tensor) -> list[Tensor]:
        linears = (y for y in self.fast.children() if isinstance(y, torch.nn.Linear))
        return [linear(inner if linear is self.fast.out_proj else x) for linear in linears]

    def contenders(
        self, bind: Callable[[Any], timing.Call], projections: timing.Call, peers: bool
    ) -> list[Contender]:
        """`bind` makes a layer's call, whose result begins with the output."""
        want = checked(bind(self.plain)()[0]).detach()  # type: ignore[index]
        ours = Contender("longwave", bind(self.fast), want, LAYER_LIMIT)
        ours = replace(ours, checked=lambda result: checked(result[0]).detach())
        floor = replace(ours.peer("linears", projections), checked=lambda _: want)
        return [ours, floor, ours.peer("plain", bind(self.plain))] if peers else [ours, floor]


def activations(batch: int, length: int) -> tuple[Tensor, Tensor]:
    """The inputs of the layer, and of its output projection."""
    normal = partial(Random(DEVICE, seed=0).normal, batch, length, dtype=DTYPE)
    return normal(HIDDEN), normal(VALUE_HEADS * HEAD_DIM)


def prefill(peers: bool) -> Cases:
    for kind in KINDS:
        layers = Layers(kind)
        for shape in SHAPES:
            x, inner = activations(*shape)
            floor = partial(layers.projections, x, inner)
            yield f"{kind}, {shape}", layers.contenders(partial(forward, x), floor, peers)


def forward(x: Tensor, layer: Any, cache: Any = None) -> timing.Call:
    return lambda: [layer(x, cache)]


def with_backward(call: Callable[[], Any], leaves: list[Tensor]) -> timing.Call:
    d_outputs = [random_like(y) for y in call()]

    def step() -> list[Tensor]:
        outputs = call()
        torch.autograd.grad(outputs, leaves, d_outputs, allow_unused=True)
        return [y.detach() for y in outputs]

    return step


def train(_peers: bool) -> Cases:
    """Without transformers' own, as FLA 0.5.2's backward pass refuses Hopper with Triton 3.6."""
    for kind in KINDS:
        layers = Layers(kind)
        weights = list(layers.fast.requires_grad_().parameters())
        for shape in SHAPES:
            x, inner = activations(*shape)
            ours, floor = layers.contenders(partial(forward, x), list, peers=False)
            leaves = [x.requires_grad_(), inner.requires_grad_(), *weights]
            step = replace(ours, call=with_backward(ours.call, leaves))
            linears = with_backward(partial(layers.projections, x, inner), leaves)
            yield f"{kind}, {shape}", [step, replace(floor, call=linears)]


def after_a_prompt(layers: Layers, x: Tensor, layer: Any) -> timing.Call:
    cache = layers.transformers.DynamicCache(config=layers.config)
    layer(activations(len(x), 5)[0], cache)
    return forward(x, layer, cache)


def decode(peers: bool) -> Cases:
    for kind in KINDS:
        layers = Layers(kind)
        for batch in DECODE_BATCHES:
            x, inner = activations(batch, 1)
            bind, floor = partial(after_a_prompt, layers, x), partial(layers.projections, x, inner)
            yield f"{kind}, {batch}, graph", layers.contenders(bind, floor, peers)
            if batch == 1:
                case = layers.contenders(bind, floor, peers)
                yield f"{kind}, 1, eager", [replace(y, clock=timing.time_on_host) for y in case]
