"""Runs the three operators, checks them against float64 and prints their error and speed.

From the root of the repository: python -m examples.demo
"""

import timeit

import torch
from benchmarks import based, comba, timing, video
from benchmarks.contenders import Contender
from reference import inputs


def report(name: str, shape: object, contender: Contender, device: str) -> None:
    error = contender.check()
    if device == "cuda":
        us = timing.time_in_turns([contender.call])[0].median
    else:
        us = 1e6 * min(timeit.repeat(contender.call, number=1, repeat=3))
    if contender.flops:
        rate = f"{contender.flops / us / 1e6:.3g} TFLOP/s"
    else:
        rate = f"{contender.least_bytes / us / 1e3:.4g} GB/s"
    print(f"{name:7}{shape!s:28}{error:9.1e}{contender.limit:9.0e}{us:11.1f}  {rate}", flush=True)


def main() -> None:
    if torch.cuda.is_available():
        device = "cuda"
        comba_shape, based_shape = (3, 6144, 32, 128, 128), (1, 8192, 12, 16, 64)
        video_shape = ([18], 3, 1560, 12, 128)
        print(f"Full sizes in bf16 on {torch.cuda.get_device_name()}.")
    else:
        device = "cpu"
        comba_shape, based_shape = (1, 512, 4, 128, 128), (1, 512, 4, 16, 64)
        video_shape = ([4], 2, 128, 4, 128)
        print("No GPU: small sizes in bf16 on the CPU back end, which is not built for speed.")

    print("Shapes are (B, T, H, K, V), and for video (cached frames, new frames, S, NH, D).\n")
    print(f"{'':7}{'shape':28}{'error':>9}{'limit':>9}{'us':>11}  rate")
    [ours] = comba.forward(inputs.comba(*comba_shape, device=device), peers=False)
    report("Comba", comba_shape, ours, device)
    [ours] = based.forward(inputs.based(*based_shape, device=device), peers=False)
    report("Based", based_shape, ours, device)
    [ours] = video.forward(inputs.video(*video_shape, device=device), peers=False)
    report("video", video_shape, ours, device)


if __name__ == "__main__":
    main()
