"""Finds the samples of a packed batch, once for all layers of a transformers model."""

from typing import Any

import torch
from torch import Tensor

# Its layers are not given `position_ids`. `cu_seq_lens_q` would change what its attention does.
BOUNDS_KEYWORD = "longwave_cu_seqlens"

_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")


def pass_bounds(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A forward pre-hook of the module that holds the decoder layers.

    A packed batch gets no cache. That could hold only one sample a row, and beside one,
    transformers' own attention ignores the packing.
    """
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None or given.get("cache") is not None or given.get("past_key_values") is not None:
        return None
    batch, length = tokens.shape[:2]
    positions, bounds = given.get("position_ids"), given.get("cu_seq_lens_q")
    if bounds is None and positions is not None and length > 1:
        bounds = _bounds_of(positions, given.get("attention_mask"), batch)
    if bounds is None:
        return None
    caches = model.config.use_cache if given.get("use_cache") is None else given["use_cache"]
    # Without a cache the two cases compute the same, so a compiled graph need not branch on data.
    if (caches or not torch.compiler.is_compiling()) and len(bounds) == batch + 1:
        return None
    if positions is None:
        given["position_ids"] = _positions_of(bounds.to(tokens.device), batch, length)
    given.pop("cache", None)
    return (), given | {BOUNDS_KEYWORD: bounds, "use_cache": False}


def _bounds_of(positions: Tensor, mask: object, batch: int) -> Tensor | None:
    """In the flattened batch. Multimodal positions tell the samples only with a row for text."""
    if positions.ndim == 3:
        if len(positions) != 4:
            return None
        positions = positions[0]
    positions = positions.expand(batch, -1)
    if isinstance(mask, Tensor) and mask.ndim == 2:
        # Padding has arbitrary positions.
        is_token = mask != 0
        starts = ((positions == 0) & is_token & (is_token.cumsum(1) > 1))[:, 1:]
    else:
        starts = positions.diff() != 1
    edge = starts.new_ones(batch, 1)
    return torch.cat([torch.cat([edge, starts], dim=1).flatten(), edge[0]]).nonzero()[:, 0]


def _positions_of(bounds: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, device=bounds.device)
    samples = torch.searchsorted(bounds, tokens, right=True) - 1
    return (tokens - bounds[samples]).view(batch, length)
