"""Loads the compiled operators."""

from pathlib import Path

import torch

torch.ops.load_library(Path(__file__).with_name("liblongwave_torch.so"))  # type: ignore[no-untyped-call]

ops = torch.ops.longwave
