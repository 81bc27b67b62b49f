"""How far an output may lie from its float64 reference."""

import torch
from torch import Tensor

# Limits on the relative Frobenius error, by the dtype of the output.
COMBA_LIMITS = {torch.bfloat16: 8e-3, torch.float16: 2e-3, torch.float32: 1e-4}
BASED_LIMITS = {torch.bfloat16: 6e-3, torch.float16: 2e-3, torch.float32: 1e-4}
VIDEO_LIMITS = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 1e-4}
QUANTIZED_LIMIT = 4.5e-2  # of the 8-bit frame cache
# The convolution and the norm round once.
ROUNDING_LIMITS = {torch.bfloat16: 3e-3, torch.float16: 5e-4, torch.float32: 1e-5}

# A fault at one seam vanishes in the error of a long output, so each block of tokens of each head
# has a limit too. A block averages fewer roundings, hence the slack.
BLOCK_TOKENS = 64
BLOCK_SLACK = 3


def relative_error(got: Tensor, want: Tensor) -> float:
    return float(torch.dist(got.double(), want.double()) / want.double().norm())


def block_errors(got: Tensor, want: Tensor) -> Tensor:
    """The relative errors of a (B, T, H, D) output, as (B, blocks, H)."""
    pair = torch.stack([got.double() - want.double(), want.double()]).square().sum(-1)
    padded = torch.nn.functional.pad(pair, (0, 0, 0, -got.shape[1] % BLOCK_TOKENS))
    noise, signal = padded.unflatten(2, (-1, BLOCK_TOKENS)).sum(3)
    return torch.where(noise == 0, 0, noise / signal).sqrt()


def assert_accurate(got: Tensor, want: Tensor, limit: float) -> None:
    """Holds a (B, T, H, D) output to the limit, as a whole and block by block. NaN fails."""
    assert got.shape == want.shape, f"shape {tuple(got.shape)}, expected {tuple(want.shape)}"
    overall, blocks = relative_error(got, want), block_errors(got, want)
    failed = (~(blocks <= BLOCK_SLACK * limit)).nonzero().tolist()
    summary = f"error {overall:.2e}, worst block {blocks.max():.2e}, limit {limit:.0e}"
    assert not failed, f"{summary}; {len(failed)} bad [row, block, head], from {failed[:8]}"
    assert overall <= limit, summary
