"""Video attention: a new chunk of frames attends to a pool of cached frames and to itself."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from longwave._autocast import autocast
from longwave._autograd import call_keeping_unsaved, is_traced, missing_gradient
from longwave._library import declare
from longwave._versions import VersionCheck, without_storage


@overload
def causal_video_cache_attention(
    q: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    frame_table: Tensor,
    cache_frames: Tensor,
    frame_tokens: int,
    scale: float | None = None,
    *,
    return_lse: Literal[False] = False,
    frame_bias: Tensor | None = None,
) -> Tensor: ...


@overload
def causal_video_cache_attention(
    q: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    frame_table: Tensor,
    cache_frames: Tensor,
    frame_tokens: int,
    scale: float | None = None,
    *,
    return_lse: Literal[True],
    frame_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...


def causal_video_cache_attention(
    q: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    frame_table: Tensor,
    cache_frames: Tensor,
    frame_tokens: int,
    scale: float | None = None,
    *,
    return_lse: bool = False,
    frame_bias: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention of each query to its request's cached frames and to the whole new chunk.

    There is no triangular mask. A count or a used slot out of range raises on the CPU. On a GPU it
    makes that request's output NaN, or raises with LONGWAVE_CHECK=1.

    Gradients reach the chunk, and each cache that requires them. The backward pass raises if a
    cache, the table or the counts have changed in place since the call, or if `frame_bias`
    requires a gradient.

    Args:
        q, k_new, v_new: (B, CQ * S, NH, D), with D a multiple of 8 up to 256.
        k_cache, v_cache: (B, NSLOT, S, NH, D), a slot a frame, or (NSLOT, S, NH, D) for one pool
            that all requests share. Unused slots may hold anything. Autocast leaves them alone.
        frame_table: (B, P) int32, the slot of each cached frame, oldest first.
        cache_frames: (B,) int32, how many entries of each row of the table count.
        frame_tokens: S, the tokens in a frame.
        scale: D ** -0.5 by default.
        return_lse: also return the natural log of the softmax denominator.
        frame_bias: (B, P) float32, added to the logits of each cached frame; -inf hides it,
            and it then costs no time.

    Returns:
        o, with the shape and dtype of `v_new`; or (o, lse), with lse (B, NH, CQ * S) in float32.
    """
    frames = (*autocast(q, k_new, v_new), k_cache, v_cache)
    rest = (frame_table, cache_frames, frame_tokens, scale, return_lse, frame_bias)
    outputs: tuple[Tensor, Tensor] = _attention(*frames, *rest)
    return outputs if return_lse else outputs[0]


def with_window(
    options: dict[str, Any], table: Tensor, counts: Tensor, window: int, sink: int
) -> dict[str, Any]:
    """`options` with a `frame_bias` that hides all but the sink and the latest `window - sink`."""
    if not isinstance(window, int | torch.SymInt) or window < sink:
        raise ValueError(f"window: expected a number of frames of at least {sink}, got {window}")
    bias, expected = options.get("frame_bias"), (table.shape, torch.float32, table.device)
    if bias is None:
        bias = torch.zeros_like(table, dtype=torch.float32)
    elif not isinstance(bias, Tensor) or (bias.shape, bias.dtype, bias.device) != expected:
        return options  # which the core refuses
    kept = min(window - sink, table.shape[1])
    hidden = torch.arange(kept, kept + table.shape[1], device=table.device) < counts[:, None]
    hidden[:, :sink] = False
    return options | {"frame_bias": bias.masked_fill(hidden, -torch.inf)}


def attend_to_snapshot(
    chunk: tuple[Tensor, Tensor, Tensor],
    pools: tuple[Tensor, ...],
    tables: tuple[Tensor, Tensor, Tensor],
    current_stamps: Tensor,
    check_versions: VersionCheck | None,
    /,
    scale: float | None = None,
    *,
    return_lse: bool = False,
    frame_bias: Tensor | None = None,
) -> Any:
    """Attention through `tables`, earlier copies of a FrameCache's table, counts and stamps.

    Both passes compare the stamps. The backward pass first calls `check_versions`.
    """
    frames = (*autocast(*chunk), *pools)
    frame_table, cache_frames, stamps = tables
    rest = (frame_table, cache_frames, pools[0].shape[2], scale, return_lse, frame_bias)
    o, lse = call_keeping_unsaved(
        _Attention, _snapshot_attention, *frames, *rest, stamps, current_stamps
    )
    if check_versions is not None and o.grad_fn is not None:
        o.grad_fn.check_versions = check_versions
    return (o, lse) if return_lse else o


def attend_to_quantized(
    chunk: tuple[Tensor, Tensor, Tensor],
    pools: tuple[Tensor, ...],
    tables: tuple[Tensor, Tensor],
    frame_tokens: int,
    stamps: tuple[Tensor, Tensor] | tuple[None, None],
    /,
    scale: float | None = None,
    *,
    return_lse: bool = False,
    frame_bias: Tensor | None = None,
) -> Any:
    """`pools` are 8-bit keys, values and key centres; `stamps`, a snapshot's and the cache's."""
    k_cache, v_cache, key_centres = pools
    rest = (frame_tokens, scale, return_lse, frame_bias, key_centres, *stamps)
    o, lse = _quantized_attention(*autocast(*chunk), k_cache, v_cache, *tables, *rest)
    return (o, lse) if return_lse else o


class _Attention(torch.autograd.Function):
    """The formula of both operators. That for a snapshot has two more arguments, the stamps."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor | None]:
        chunk, history, stamps = args[:3], args[3:7], args[11:]
        frame_tokens, scale, return_lse, frame_bias = args[7:11]
        arguments = (*chunk, *history, frame_tokens, scale, True, frame_bias)
        ctx.check_versions = None
        if stamps:
            o, lse = _snapshot_attention(*arguments, *stamps)
            ctx.save_for_backward(o, lse, frame_bias, *chunk)
            # Not saved: autograd would refuse any append. The stamps check these slot by slot.
            ctx.history = history
        else:
            o, lse = _attention(*arguments)
            ctx.save_for_backward(o, lse, frame_bias, *chunk, *history)
            ctx.history = ()
            if not is_traced(o):
                ctx.check_versions = _version_check(*history, frame_bias)
        ctx.stamps, ctx.frame_tokens, ctx.scale = stamps, frame_tokens, scale
        ctx.needs_gradient = [x is not None and x.requires_grad for x in (*history[:2], frame_bias)]
        if not torch.compiler.is_dynamo_compiling():
            ctx.set_materialize_grads(False)
        return o, lse if return_lse else None

    @staticmethod
    def backward(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.check_versions is not None:
            ctx.check_versions()
        o, lse, frame_bias, *tensors = ctx.saved_tensors
        *caches_wanted, bias_wanted = ctx.needs_gradient
        if d_o is None:
            d_o = o.new_zeros(o.shape[-1]).expand_as(o)
        d_bias = None
        if bias_wanted:
            d_bias = missing_gradient("causal_video_cache_attention's frame_bias", d_o, frame_bias)
        call = (*tensors, *ctx.history, ctx.frame_tokens, ctx.scale, frame_bias)
        stamps = ctx.stamps or (None, None)
        gradients = _backward(*call, o, lse, d_o, d_lse, *stamps, *caches_wanted)
        return *gradients, None, None, None, None, None, d_bias, *(None for _ in ctx.stamps)


def _version_check(*history: Tensor | None) -> VersionCheck:
    names = ("k_cache", "v_cache", "frame_table", "cache_frames", "frame_bias")
    return VersionCheck(
        {name: without_storage(x) for name, x in zip(names, history, strict=True)},
        "since the forward pass of longwave.causal_video_cache_attention, whose gradients "
        "depend on it",
    )


def _fake_attention(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None]:
    o, return_lse = q.new_empty(q.shape), rest[8]
    if not return_lse:
        return o, None
    batch, tokens, heads, _ = q.shape
    return o, q.new_empty((batch, heads, tokens), dtype=torch.float32)


_attention = declare("causal_video_cache_attention", _Attention)(_fake_attention)
_snapshot_attention = declare("video_snapshot_attention", _Attention)(_fake_attention)
_quantized_attention = declare("quantized_video_attention")(_fake_attention)


@declare("video_backward")
def _backward(*args: Any) -> tuple[Tensor | None, ...]:
    wanted = (True, True, True, *args[-2:])
    return tuple(x.new_empty(x.shape) if w else None for x, w in zip(args[:5], wanted, strict=True))
