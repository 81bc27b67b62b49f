"""Streams a video through diffusers' Wan transformer, a chunk at a time, on FrameCache.

The result is compared with one pass over all frames, in diffusers' own attention under a
block-causal mask. The weights are random, and nothing is downloaded.

From the root of the repository: python -m examples.wan
"""

import sys
from functools import partial

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor
from reference.accuracy import relative_error
from torch import Tensor

import longwave

BATCH, CHANNELS, FRAMES, HEIGHT, WIDTH = 2, 16, 12, 10, 14  # of the latent video
FRAME_TOKENS = (HEIGHT // 2) * (WIDTH // 2)
CHUNK = 2  # frames generated together
CAPACITY, SINK = 5, 1  # the earlier frames that a chunk sees: the first, and the newest four
HEADS, HEAD_DIM, TEXT_DIM = 2, 128, 32
LIMITS = {torch.float32: 1e-4, torch.bfloat16: 3e-2}  # on a chunk's relative error

Rotation = tuple[Tensor, Tensor]  # cosines and sines, (1, T, 1, D), each given twice


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turns each pair of neighbouring channels, taken as a complex number."""
    turns = torch.complex(*(part[..., ::2].float() for part in rotation))
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


class CachedAttention:
    """A processor for one layer's self-attention. `commit` keeps the chunk of its last call."""

    def __init__(self, cache: longwave.FrameCache) -> None:
        self.cache = cache

    def __call__(
        self, layer: WanAttention, x: Tensor, text: None, mask: None, rotation: Rotation
    ) -> Tensor:
        projections = layer.norm_q(layer.to_q(x)), layer.norm_k(layer.to_k(x)), layer.to_v(x)
        q, k, v = (y.unflatten(2, (layer.heads, -1)) for y in projections)
        self.k, self.v = rotate(k, rotation), v
        o = self.cache.attend(rotate(q, rotation), self.k, self.v)
        y: Tensor = layer.to_out[0](o.flatten(2))
        return y

    def commit(self) -> None:
        self.cache.append(self.k, self.v)


class Stream:
    """Makes a model take a video chunk by chunk. A chunk may pass many times before `commit`."""

    def __init__(self, model: WanTransformer3DModel) -> None:
        self.start = 0  # the first frame of the chunk
        self.processors = []
        for block in model.blocks:
            cache = longwave.FrameCache(
                BATCH,
                FRAME_TOKENS,
                HEADS,
                HEAD_DIM,
                capacity=CAPACITY,
                sink=SINK,
                dtype=model.dtype,
                device=model.device,
            )
            self.processors.append(CachedAttention(cache))
            block.attn1.set_processor(self.processors[-1])
        model.rope.register_forward_hook(self.offset_positions)

    def offset_positions(self, rope: torch.nn.Module, args: tuple[Tensor], _: Rotation) -> Rotation:
        """The model numbers frames from 0. This gives it the end of a longer video's rotation."""
        batch, channels, frames, height, width = args[0].shape
        so_far = torch.empty(batch, channels, self.start + frames, height, width, device="meta")
        cos, sin = rope.forward(so_far)
        return cos[:, self.start * FRAME_TOKENS :], sin[:, self.start * FRAME_TOKENS :]

    def commit(self) -> None:
        for processor in self.processors:
            processor.commit()
        self.start += CHUNK


def make_model(device: str, dtype: torch.dtype) -> WanTransformer3DModel:
    torch.manual_seed(0)
    model = WanTransformer3DModel(
        num_attention_heads=HEADS,
        attention_head_dim=HEAD_DIM,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_dim=TEXT_DIM,
        ffn_dim=256,
        num_layers=2,
    ).requires_grad_(False)
    # As initialised, attention is nearly uniform and adds little, which would hide a fault in it.
    for block in model.blocks:
        block.attn1.norm_q.weight *= 2
        block.attn1.to_out[0].weight *= 30
    return torch.nn.Module.to(model, device, dtype)


def streamed(model: WanTransformer3DModel, video: Tensor, time: Tensor, text: Tensor) -> Tensor:
    stream, outputs = Stream(model), []
    for chunk in video.split(CHUNK, dim=2):
        model(torch.randn_like(chunk), time, text)  # a denoising step, which leaves no trace
        outputs.append(model(chunk, time, text).sample)
        stream.commit()
    return torch.cat(outputs, dim=2)


def block_causal_mask(device: torch.device) -> Tensor:
    """A query sees its whole chunk, the sink, and the newest frames before its chunk."""
    frame = torch.arange(FRAMES, device=device).repeat_interleave(FRAME_TOKENS)
    start = (frame - frame % CHUNK)[:, None]
    return (frame < start + CHUNK) & ((frame < SINK) | (frame >= start - (CAPACITY - SINK)))


def in_one_pass(model: WanTransformer3DModel, video: Tensor, time: Tensor, text: Tensor) -> Tensor:
    attend, mask = WanAttnProcessor(), block_causal_mask(video.device)

    def masked(layer: WanAttention, x: Tensor, text: None, _: None, rotation: Rotation) -> Tensor:
        y: Tensor = attend(layer, x, text, mask, rotation)
        return y

    for block in model.blocks:
        block.attn1.set_processor(masked)
    output: Tensor = model(video, time, text).sample
    return output


def main(device: str, dtype: torch.dtype) -> None:
    print(f"Wan on {device} in {dtype}: {FRAMES} frames, {CHUNK} a chunk, {CAPACITY} cached.")
    torch.manual_seed(1)
    normal = partial(torch.randn, dtype=dtype, device=device)
    video, text = normal(BATCH, CHANNELS, FRAMES, HEIGHT, WIDTH), normal(BATCH, 8, TEXT_DIM)
    time = torch.full((BATCH,), 500, device=device)

    got, want = (
        run(make_model(device, dtype), video, time, text).split(CHUNK, dim=2)
        for run in (streamed, in_one_pass)
    )
    errors = list(map(relative_error, got, want))
    print("The relative error of each chunk:", *(f"{error:.1e}" for error in errors))
    if not all(error <= LIMITS[dtype] for error in errors):
        sys.exit(f"The stream and the single pass disagree: the limit is {LIMITS[dtype]:.0e}.")
    print("The stream agrees with the single pass.")


if __name__ == "__main__":
    if torch.cuda.is_available():
        main("cuda", torch.bfloat16)
    else:
        main("cpu", torch.float32)
