"""Layers built on the operators."""

from typing import Literal, cast, get_args

from torch import Tensor, nn

from longwave._arguments import require_tensors, require_tensors_or_none
from longwave._based import based, based_step

__all__ = ["BasedLinearAttention"]

Mode = Literal["parallel", "chunk", "fused_chunk"]


class BasedLinearAttention(nn.Module):
    """Based between bias-free projections. Every call maps (B, T, hidden_size) to the same.

    To decode::

        y, state = layer.prefill(prompt)
        y = layer.step(token, state)

    Args:
        feature_dim: the width of a head's queries and keys; up to 32 for decoding.
        num_key_value_heads, num_heads: equal, and a divisor of `hidden_size`.
        mode: flash-linear-attention's choice of kernel. Here they all run the same one.
        scale: multiplies each product of a query and a key. None means `feature_dim ** -0.5`,
            which weights from flash-linear-attention need, but for its parallel mode before 0.6.
    """

    def __init__(
        self,
        hidden_size: int,
        feature_dim: int = 16,
        num_key_value_heads: int = 12,
        num_heads: int = 12,
        mode: Mode = "parallel",
        scale: float | None = 1.0,
    ) -> None:
        super().__init__()
        if mode not in get_args(Mode):
            raise ValueError(f"mode: expected one of {get_args(Mode)}, got {mode!r}")
        if num_key_value_heads != num_heads:
            raise ValueError(
                f"num_key_value_heads: expected num_heads, {num_heads}, got {num_key_value_heads}"
            )
        if num_heads < 1 or hidden_size % num_heads:
            raise ValueError(
                f"num_heads: expected a divisor of hidden_size, {hidden_size}, got {num_heads}"
            )
        self.num_heads = num_heads
        self.scale = scale
        self.q_proj = nn.Linear(hidden_size, num_heads * feature_dim, bias=False)
        self.k_proj = nn.Linear(hidden_size, num_heads * feature_dim, bias=False)
        self.v_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.o_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, x: Tensor, *, cu_seqlens: Tensor | None = None) -> Tensor:
        """`cu_seqlens` bounds sequences packed into a batch of 1, as in `longwave.based`."""
        o, _ = based(*self._split(x), scale=self.scale, cu_seqlens=cu_seqlens)
        return self._merge(o)

    def prefill(
        self, x: Tensor, state: Tensor | None = None, *, cu_seqlens: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Like `forward`, but goes on from `state` and also returns a new one. Differentiable."""
        require_tensors_or_none(state=state)
        o, state = based(
            *self._split(x),
            scale=self.scale,
            initial_state=state,
            output_final_state=True,
            cu_seqlens=cu_seqlens,
        )
        return self._merge(o), cast(Tensor, state)

    def step(self, x: Tensor, state: Tensor, *, state_indices: Tensor | None = None) -> Tensor:
        """Decodes one or a few tokens and updates `state` in place, as `longwave.based_step`."""
        o = based_step(*self._split(x), state=state, state_indices=state_indices, scale=self.scale)
        return self._merge(o)

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not isinstance(x, Tensor) or x.dim() != 3 or x.shape[2] != self.q_proj.in_features:
            require_tensors(x=x)
            raise ValueError(
                f"x: expected shape (B, T, {self.q_proj.in_features}), got {tuple(x.shape)}"
            )
        heads = (self.num_heads, -1)
        return (
            self.q_proj(x).unflatten(2, heads),
            self.k_proj(x).unflatten(2, heads),
            self.v_proj(x).unflatten(2, heads),
        )

    def _merge(self, o: Tensor) -> Tensor:
        y: Tensor = self.o_proj(o.flatten(2))
        return y
