"""The forward pass of transformers' Qwen3-Next and Qwen3.5 layers, on their own caches."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from longwave._autograd import is_differentiated
from longwave._conv import _short_conv, _short_conv_step
from longwave._serving import _comba_step
from longwave.compat._arguments import as_gate, cast
from longwave.compat._mixer import Mixer
from longwave.compat._packing import BOUNDS_KEYWORD


def forward(
    self: Any,
    hidden_states: Tensor,
    cache_params: Any = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Later releases of transformers pass the cache as `cache`."""
    cache = kwargs.get("cache", cache_params)
    batch, length, _ = hidden_states.shape
    cu_seqlens = kwargs.get(BOUNDS_KEYWORD, kwargs.get("cu_seq_lens_q"))
    if cu_seqlens is not None and cache is not None:
        if len(cu_seqlens) != batch + 1:
            raise ValueError("cu_seq_lens_q: expected one sample a row, as a cache holds no more")
        cu_seqlens = None
    if attention_mask is not None:
        hidden_states = cast(hidden_states * attention_mask[:, :, None], hidden_states.dtype)
    mixer = _project(self, hidden_states)
    if cache is not None:
        y = _with_cache(mixer, cache, self.layer_idx)
    elif cu_seqlens is None:
        y, _ = mixer.from_zero(None, False)
    else:
        packed = [None if x is None else x.flatten(0, 1)[None] for x in mixer[:4]]
        mixer = Mixer._make([*packed, *mixer[4:]])
        y, _ = mixer.from_zero(cu_seqlens.to(hidden_states.device), False)
        y = y.view(batch, length, y.shape[2])
    output: Tensor = self.out_proj(y)
    return output


@functools.cache
def _side_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call, unused-ignore]


def _apply_each(projections: Sequence[Module], x: Tensor) -> list[Tensor]:
    """For one token a projection is mostly latency. A CUDA graph can run them side by side."""
    decodes = x.is_cuda and x.shape[1] == 1 and not is_differentiated((x,))
    if torch.compiler.is_compiling() or not (decodes and torch.cuda.is_current_stream_capturing()):
        return [projection(x) for projection in projections]
    main = torch.cuda.current_stream(x.device)
    streams = [_side_stream(x.device, i) for i in range(len(projections) - 1)]
    results = []
    for projection, stream in zip(projections, streams, strict=False):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            results.append(projection(x))
    results.append(projections[-1](x))
    for stream in streams:
        main.wait_stream(stream)
    return results


def _project(layer: Any, x: Tensor) -> Mixer:
    if hasattr(layer, "in_proj_z"):
        modules = (layer.in_proj_b, layer.in_proj_a, layer.in_proj_z, layer.in_proj_qkv)
        b, a, gate, projected = _apply_each(modules, x)
        z = cast(gate, projected.dtype)
    else:
        z, (ba, projected) = None, _apply_each((layer.in_proj_ba, layer.in_proj_qkvz), x)
        # Each key head has its values of b, then those of a. Gathering these is the only copy.
        b, a = torch.unflatten(ba, 2, (layer.num_k_heads, 2, -1)).movedim(3, 0).flatten(3).unbind()
    b, a, A_log, dt_bias = (as_gate(y, projected) for y in (b, a, layer.A_log, layer.dt_bias))
    norm = layer.norm
    weights = (layer.conv1d.weight.squeeze(1), A_log, dt_bias, norm.weight)
    sizes = (layer.num_k_heads, layer.head_k_dim)
    return Mixer(projected, z, b, a, *weights, *sizes, norm.variance_epsilon)


def _with_cache(mixer: Mixer, cache: Any, index: int) -> Tensor:
    has_state = cache.has_previous_state(index, state_idx=0)
    layer = cache.layers[index]
    state = cast(layer.recurrent_states[0], torch.float32) if has_state else None
    if layer.record_past:
        return _recorded(mixer, cache, index, state)
    if state is None:
        return _first_call(mixer, cache, index)
    if is_differentiated((*mixer, state, layer.conv_states[0])):
        # The cache overwrites its state, which the backward pass needs.
        return _recorded(mixer, cache, index, state.clone())
    return _in_place(mixer, cache, index, state)


def _count_tokens(layer: Any, count: int) -> None:
    """Later releases count the tokens that `update_conv_state` is given."""
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.add_(count)


def _update_conv_state(mixer: Mixer, cache: Any, index: int, first: int) -> Tensor:
    """Hands over the inputs from token `first` on. Returns them after the earlier ones."""
    x = torch.cat([part[:, first:].flatten(2) for part in mixer.conv_inputs()], dim=2)
    width = mixer.conv_weight.shape[1]
    history: Tensor = cache.update_conv_state(x.mT, index, conv_kernel_size=width)
    return history.mT


def _first_call(mixer: Mixer, cache: Any, index: int) -> Tensor:
    y, state = mixer.from_zero(None, True)
    skipped = max(y.shape[1] - mixer.conv_weight.shape[1], 0)
    _update_conv_state(mixer, cache, index, skipped)
    _count_tokens(cache.layers[index], skipped)
    cache.update_recurrent_state(state, index)
    return y


def _in_place(mixer: Mixer, cache: Any, index: int, state: Tensor) -> Tensor:
    def convolve(x: Tensor, weight: Tensor, history: Tensor) -> Tensor:
        y: Tensor = _short_conv_step(x, weight, None, True, None, history, True, None, None)
        return y

    layer = cache.layers[index]
    conv_tensors = (mixer.conv_weight, 0), (layer.conv_states[0], 1)
    qkv: Sequence[Tensor]
    if mixer.z is None:
        parts = (mixer.split_channels(x, dim) for x, dim in conv_tensors)
        qkv = [convolve(*part) for part in zip(mixer.conv_inputs(), *parts, strict=True)]
    else:
        qkv = mixer.split_heads(convolve(mixer.projected, *(x for x, _ in conv_tensors)))
    length = mixer.projected.shape[1]
    _count_tokens(layer, length)
    if length == 1:
        tokens = mixer.token_arguments(*qkv)
        o = _comba_step(*tokens, layer.recurrent_states[0], None, *mixer.raw_gates)
    else:
        o, state = mixer.delta_rule(qkv, state, True, None)
        cache.update_recurrent_state(state, index)
    return mixer.normalize(o)


def _recorded(mixer: Mixer, cache: Any, index: int, state: Tensor | None) -> Tensor:
    """Differentiable, and gives a cache that can roll back the states that it asks for."""
    length = mixer.projected.shape[1]
    history = _update_conv_state(mixer, cache, index, 0)
    convolved = _short_conv(history, mixer.conv_weight, None, True, None)[:, -length:]
    qkv = mixer.split_heads(cast(convolved, mixer.projected.dtype))
    kept = 0
    if hasattr(cache, "get_recurrent_states_to_keep"):
        kept = min(cache.get_recurrent_states_to_keep(index), length)
    outputs, states, first = [], [], 0
    for end in range(max(length - kept, 1), length + 1):
        piece = mixer._replace(b=mixer.b[:, first:end], a=mixer.a[:, first:end])
        o, state = piece.delta_rule([x[:, first:end] for x in qkv], state, True, None)
        outputs.append(o)
        states.append(state)
        first = end
    cache.update_recurrent_state(states if kept else state, index)
    return mixer.normalize(torch.cat(outputs, dim=1))
