"""Longwave behind the calls that existing code makes.

`accelerate` makes a transformers model run on Longwave.

Six functions have the names, argument orders and defaults of flash-linear-attention (FLA) 0.5.2,
and do not need it installed. `patch` puts them in place of FLA's own. `flat_cache_attention` serves
the flat caches of Self-Forcing.
"""

from longwave.compat._accelerate import accelerate
from longwave.compat._fla_based import fused_chunk_based, parallel_based
from longwave.compat._fla_comba import (
    chunk_comba,
    chunk_gated_delta_rule,
    fused_recurrent_comba,
    fused_recurrent_gated_delta_rule,
)
from longwave.compat._flat_cache import flat_cache_attention
from longwave.compat._patch import patch

__all__ = [
    "accelerate",
    "chunk_comba",
    "chunk_gated_delta_rule",
    "flat_cache_attention",
    "fused_chunk_based",
    "fused_recurrent_comba",
    "fused_recurrent_gated_delta_rule",
    "parallel_based",
    "patch",
]
