"""The attention of a streaming video rollout, on FrameCache and on a flat cache with PyTorch.

From the root of the repository: python -m examples.rollout
"""

import time
from typing import NamedTuple

import torch
from reference.accuracy import VIDEO_LIMITS, relative_error
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from tqdm import trange

import longwave

DTYPE = torch.bfloat16
WINDOW = 21  # frames that a query sees, those of its own chunk included
CHUNK = 3  # frames generated together
PASSES = 5  # over each chunk: four to denoise it, and one for the keys that are kept
FRAMES = 30  # in the video, so the last chunks roll the window


class Model(NamedTuple):
    layers: int
    frame_tokens: int
    heads: int
    head_dim: int


SELF_FORCING = Model(layers=30, frame_tokens=1560, heads=12, head_dim=128)
SMALL = Model(layers=2, frame_tokens=16, heads=2, head_dim=64)


class FlatCache:
    """Each pass writes its chunk behind the history. A full cache is shifted to make room."""

    def __init__(self, model: Model, device: str) -> None:
        shape = (2, 1, WINDOW * model.frame_tokens, model.heads, model.head_dim)
        self.tokens = torch.zeros(shape, dtype=DTYPE, device=device)
        self.length = 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self.tokens[:, :, : self.length + k.shape[1]]
        keys[:, self.length :], values[:, self.length :] = k, v
        heads = (x.transpose(1, 2) for x in (q, keys, values))
        return scaled_dot_product_attention(*heads).transpose(1, 2)

    def append(self, k: Tensor, v: Tensor) -> None:
        """Keeps what the last pass wrote."""
        if self.length + k.shape[1] < self.tokens.shape[2]:
            self.length += k.shape[1]
        else:
            self.tokens[:, :, : self.length] = self.tokens[:, :, k.shape[1] :].clone()


Cache = longwave.FrameCache | FlatCache


def generate_chunk(caches: list[Cache], q: Tensor, k: Tensor, v: Tensor) -> None:
    for _ in range(PASSES):
        for cache in caches:
            cache.attend(q, k, v)
    for cache in caches:
        cache.append(k, v)


def clock(device: str) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def main() -> None:
    if torch.cuda.is_available():
        device, model = "cuda", SELF_FORCING
        print(f"Self-Forcing's size on {torch.cuda.get_device_name()}: {model}")
    else:
        device, model = "cpu", SMALL
        print(f"No GPU: a small size on the CPU back end, which is not built for speed: {model}")
    print(f"{FRAMES} frames in a window of {WINDOW}, {CHUNK} a chunk, {PASSES} passes a chunk.")

    layers, frame_tokens, heads, head_dim = model
    contenders: dict[str, list[Cache]] = {
        "FrameCache": [
            longwave.FrameCache(
                1,
                frame_tokens,
                heads,
                head_dim,
                capacity=WINDOW - CHUNK,
                dtype=DTYPE,
                device=device,
            )
            for _ in range(layers)
        ],
        "flat cache, PyTorch": [FlatCache(model, device) for _ in range(layers)],
    }
    seconds, difference = dict.fromkeys(contenders, 0.0), 0.0
    torch.manual_seed(0)
    for _ in trange(FRAMES // CHUNK, unit="chunk"):
        chunk = torch.randn(3, 1, CHUNK * frame_tokens, heads, head_dim, device=device).to(DTYPE)
        # Outside the time, so it also lets PyTorch prepare its kernel for this length.
        ours, flat = (caches[-1].attend(*chunk) for caches in contenders.values())
        error = relative_error(ours, flat)
        assert error < 2 * VIDEO_LIMITS[DTYPE], f"the outputs differ by {error:.1e}"
        difference = max(difference, error)
        for name, caches in contenders.items():
            start = clock(device)
            generate_chunk(caches, *chunk)
            seconds[name] += clock(device) - start

    for name, total in seconds.items():
        print(f"{name:20}{total:7.3f} s{total / seconds['FrameCache']:7.2f}x")
    print(f"The outputs agree to a relative error of {difference:.1e}.")


if __name__ == "__main__":
    main()
