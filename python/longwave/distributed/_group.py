"""A process group, and the two collectives that NCCL and gloo both offer for any device."""

import torch
import torch.distributed as dist
from torch import Tensor


class Group:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group: expected one that holds this process, got one without it")

    def gather(self, x: Tensor) -> Tensor:
        """The ranks' tensors, along a new first axis."""
        gathered = x.new_empty((self.size, *x.shape))
        dist.all_gather(list(gathered), x.contiguous(), self._group)
        return gathered

    def sum(self, x: Tensor) -> Tensor:
        """The sum of the ranks' tensors."""
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._group)
        return total
