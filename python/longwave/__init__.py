"""Attention kernels for long sequences: Comba, Based and video attention."""

from longwave._based import parallel_based
from longwave._comba import comba, comba_forward, comba_step
from longwave._frame_cache import FrameCache
from longwave._video import causal_video_cache_attention

__version__ = "0.1.0"
__all__ = [
    "FrameCache",
    "causal_video_cache_attention",
    "comba",
    "comba_forward",
    "comba_step",
    "parallel_based",
]
