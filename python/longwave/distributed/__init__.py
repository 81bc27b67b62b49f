"""The three operators, with a sequence or a frame cache spread over a process group.

Every rank of the group makes each call, and each backward pass. Gradients are those of the sum of
the ranks' losses, and that of an input which all ranks hold is the sum of the ranks' gradients.
"""

from longwave.distributed._based import based
from longwave.distributed._comba import comba
from longwave.distributed._video import causal_video_cache_attention

__all__ = ["based", "causal_video_cache_attention", "comba"]
