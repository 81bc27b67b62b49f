"""Prints the errors of the 8-bit frame cache beside those of the 16-bit one.

    python -m benchmarks.quantized_errors [IMAGE]

With an image it also takes the activations of DINOv2-small, from the model hub, as it pans across.
"""

import argparse
import statistics
from collections.abc import Iterator

import torch
from reference import quantized
from reference.accuracy import relative_error
from reference.inputs import Random
from reference.quantized import Rollout
from torch import Tensor
from torch.nn.functional import interpolate

import longwave

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FRAMES, FRAME_TOKENS = 24, 1560
VIEW, PAN = 518, 9  # in pixels: 1,370 tokens a frame, and less than a patch from frame to frame


def errors(rollout: Rollout) -> tuple[float, float]:
    """Of the last frame's attention in bf16, to a 16-bit and to an 8-bit cache of the others."""
    q, k, v = rollout = Rollout(*(x.bfloat16() for x in rollout))
    want, (batch, frames, *sizes) = rollout.exact(), k.shape

    def error(is_quantized: bool) -> float:
        cache = longwave.FrameCache(
            batch, *sizes, capacity=frames, dtype=k.dtype, device=DEVICE, quantized=is_quantized
        )
        cache.append(k[:, :-1].flatten(1, 2), v[:, :-1].flatten(1, 2))
        return relative_error(cache.attend(q[:, -1], k[:, -1], v[:, -1]), want)

    return error(False), error(True)


def synthetic_rows() -> Iterator[tuple[str, tuple[float, float]]]:
    outlier = {"a sink made by one outlier channel": quantized.outlier_sink}
    for name, change in {"normal": lambda _: None, **quantized.HARD_INPUTS, **outlier}.items():
        rollout = quantized.normal(Random(DEVICE, seed=0), FRAMES, FRAME_TOKENS)
        change(rollout)
        yield name, errors(rollout)


def pan_across(image: Tensor) -> Tensor:
    """Normalised frames (FRAMES, 3, VIEW, VIEW), from an image (H, W, 3) of bytes."""
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    pixels = ((image / 255 - mean) / deviation).permute(2, 0, 1)[None]
    pixels = interpolate(pixels, size=VIEW + FRAMES * PAN, mode="bicubic")
    corners = range(0, FRAMES * PAN, PAN)
    return torch.cat([pixels[..., i : i + VIEW, i : i + VIEW] for i in corners]).to(DEVICE)


@torch.no_grad()
def dinov2_activations(path: str) -> list[Rollout]:
    """Each layer's queries of the last frame, and its keys and values of all."""
    from PIL import Image
    from transformers import AttentionInterface, AutoModel

    layers = []

    def record(_: object, *qkv: Tensor, **__: object) -> tuple[Tensor, None]:
        q, k, v = (x.transpose(1, 2)[None] for x in qkv[:3])
        layers.append(Rollout(q[:, -1:], k, v))
        return torch.nn.functional.scaled_dot_product_attention(*qkv[:3]).transpose(1, 2), None

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="record")
    image = Image.open(path).convert("RGB")
    pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8)
    model.to(DEVICE)(pan_across(pixels.view(image.height, image.width, 3)))
    return layers


def layer_rows(layers: list[Rollout]) -> Iterator[tuple[str, tuple[float, float]]]:
    wide, narrow = zip(*map(errors, layers), strict=True)
    yield "DINOv2-small, median layer", (statistics.median(wide), statistics.median(narrow))
    yield "DINOv2-small, worst layer", (max(wide), max(narrow))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?")
    image = parser.parse_args().image
    rows = [*synthetic_rows(), *(layer_rows(dinov2_activations(image)) if image else ())]
    print("| inputs | 16-bit cache | 8-bit cache |\n| --- | --- | --- |")
    for name, (wide, narrow) in rows:
        print(f"| {name} | {wide:.2%} | {narrow:.2%} |")


if __name__ == "__main__":
    main()
