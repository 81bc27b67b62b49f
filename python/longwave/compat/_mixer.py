"""What lies between a Gated DeltaNet layer's projections: convolution, delta rule and norm.

From zero states it is one operator. Its backward pass writes the gradients of a projection's slices
into one tensor, where autograd would concatenate them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longwave._comba import _comba, _comba_backward
from longwave._conv import _short_conv, _short_conv_backward_out
from longwave._library import declare, define
from longwave._norm import _gated_rms_norm, _gated_rms_norm_backward_out


class Mixer(NamedTuple):
    """A layer's projections of some tokens, and its weights. There are H key heads, and R H value
    heads."""

    # Qwen3.5: all of q, of k and of v. Qwen3-Next: q, k, v and z of one key head after the other.
    projected: Tensor
    z: Tensor | None  # Qwen3.5's
    b: Tensor
    a: Tensor
    conv_weight: Tensor  # (C, W), for all of q, of k and of v
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    key_heads: int
    key_dim: int
    eps: float

    @property
    def head_widths(self) -> list[int]:
        """The channels of q, k and v that belong to one key head."""
        values = self.b.shape[2] // self.key_heads * self.norm_weight.shape[0]
        return [self.key_dim, self.key_dim, values]

    def split_channels(self, x: Tensor, dim: int) -> Sequence[Tensor]:
        """Into the parts for q, k and v."""
        return x.split_with_sizes([self.key_heads * width for width in self.head_widths], dim)

    def split_heads(self, x: Tensor) -> Sequence[Tensor]:
        """(B, T, C) as q, k and v, each (B, T, H, its head width)."""
        shape = (*x.shape[:2], self.key_heads)
        return [y.view(*shape, y.shape[2] // self.key_heads) for y in self.split_channels(x, 2)]

    def conv_inputs(self) -> Sequence[Tensor]:
        """The views of q, k and v in `projected`, as `split_heads` shapes them."""
        return self._interleaved()[:3] if self.z is None else self.split_heads(self.projected)

    def gate(self) -> Tensor:
        """The view of z, (B, T, H, R, V)."""
        if self.z is None:
            return torch.unflatten(self._interleaved()[3], 3, (-1, self.norm_weight.shape[0]))
        return torch.unflatten(self.z, 2, (self.key_heads, -1, self.norm_weight.shape[0]))

    def _interleaved(self) -> Sequence[Tensor]:
        widths = self.head_widths
        heads = torch.unflatten(self.projected, 2, (self.key_heads, -1))
        return heads.split_with_sizes([*widths, widths[2]], 3)

    def token_arguments(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, ...]:
        """The leading arguments of Comba's operators, from the convolution's outputs."""
        v = v.view(*self.b.shape, self.norm_weight.shape[0])
        return q, k, v, None, self.b, self.a, None, False, True

    @property
    def raw_gates(self) -> tuple[Tensor, Tensor, float]:
        return self.A_log, self.dt_bias, 1.0

    def delta_rule(
        self,
        qkv: Sequence[Tensor],
        state: Tensor | None,
        keeps_state: bool,
        cu_seqlens: Tensor | None,
    ) -> tuple[Tensor, Any]:
        """Returns o and the final state. That is laid out V first, which decodes fastest."""
        states = (state, keeps_state, cu_seqlens, True)
        o, final_state = _comba(*self.token_arguments(*qkv), *states, *self.raw_gates)
        return o, final_state

    def normalize(self, o: Tensor) -> Tensor:
        """The input of the output projection, (B, T, R H V)."""
        gate = self.gate()
        y: Tensor = _gated_rms_norm(o.view(gate.shape), gate, self.norm_weight, self.eps, True)
        return y.flatten(2)

    def from_zero(self, cu_seqlens: Tensor | None, keeps_state: bool) -> tuple[Tensor, Tensor]:
        """Returns the input of the output projection, and the delta rule's state if it is kept."""
        y, final_state, *_ = _mixer(*self, cu_seqlens, keeps_state)
        return y, final_state


_FIELDS = (
    "Tensor projected, Tensor? z, Tensor b, Tensor a, Tensor conv_weight, Tensor A_log,"
    " Tensor dt_bias, Tensor norm_weight, SymInt key_heads, SymInt key_dim, float eps"
)
_TENSORS = 8  # of the fields


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    """Also returns what the backward pass needs. It serves as its own fake kernel."""
    *fields, cu_seqlens, keeps_state = arguments
    mixer = Mixer(*fields)
    parts = zip(mixer.conv_inputs(), mixer.split_channels(mixer.conv_weight, 0), strict=True)
    qkv = [_short_conv(x, weight, None, True, cu_seqlens) for x, weight in parts]
    o, final_state = mixer.delta_rule(qkv, None, keeps_state, cu_seqlens)
    return mixer.normalize(o), final_state, *qkv, o


def _new_gradients(*arguments: Any) -> tuple[Any, ...]:
    return tuple(None if x is None else x.new_empty(x.shape) for x in arguments[:_TENSORS])


def _backward(*arguments: Any) -> tuple[Any, ...]:
    *fields, cu_seqlens, q, k, v, o, d_y, d_final_state = arguments
    mixer = Mixer(*fields)
    d_projected, d_z, _, _, d_conv_weight, *_ = _new_gradients(*fields)
    d_mixer = mixer._replace(projected=d_projected, z=d_z)
    gate = mixer.gate()
    norm = (o.view(gate.shape), gate, mixer.norm_weight, mixer.eps, True)
    d_o, d_norm_weight = _gated_rms_norm_backward_out(
        *norm, d_y.reshape(gate.shape), d_mixer.gate()
    )
    cotangents = (d_o.view(o.shape), d_final_state, False)
    *d_qkv, _, d_b, d_a, _, d_A_log, d_dt_bias = _comba_backward(
        *mixer.token_arguments(q, k, v), None, cu_seqlens, *cotangents, *mixer.raw_gates
    )
    for x, weight, d_out, d_x, d_weight in zip(
        mixer.conv_inputs(),
        mixer.split_channels(mixer.conv_weight, 0),
        d_qkv,
        d_mixer.conv_inputs(),
        mixer.split_channels(d_conv_weight, 0),
        strict=True,
    ):
        _short_conv_backward_out(x, weight, True, cu_seqlens, d_out.view(x.shape), d_x, d_weight)
    return d_projected, d_z, d_b, d_a, d_conv_weight, d_A_log, d_dt_bias, d_norm_weight


class _Mixer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        y, final_state, *saved = _mixer(*arguments)
        *ctx.options, cu_seqlens, _ = arguments[_TENSORS:]
        ctx.save_for_backward(*arguments[:_TENSORS], cu_seqlens, *saved)
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)
        return y, final_state, *saved

    @staticmethod
    def backward(
        ctx: Any, d_y: Tensor | None, d_final_state: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        d_y = torch.zeros_like(saved[-1]) if d_y is None else d_y
        inputs = (*saved[:_TENSORS], *ctx.options, *saved[_TENSORS:])
        return *_mixer_backward(*inputs, d_y, d_final_state), *[None] * 5


define(
    "mixer",
    _forward,
    f"({_FIELDS}, Tensor? cu_seqlens, bool keeps_state)"
    " -> (Tensor, Tensor?, Tensor, Tensor, Tensor, Tensor)",
)
define(
    "mixer_backward",
    _backward,
    f"({_FIELDS}, Tensor? cu_seqlens, Tensor q, Tensor k, Tensor v, Tensor o, Tensor d_y,"
    " Tensor? d_final_state) -> (Tensor, Tensor?, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
_mixer = declare("mixer", _Mixer)(_forward)
_mixer_backward = declare("mixer_backward")(_new_gradients)
