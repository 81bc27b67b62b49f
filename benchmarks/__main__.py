"""Checks and times Longwave on a GPU, beside cuDNN and, where installed, flash-linear-attention."""

import argparse
import json
from pathlib import Path

import torch

from benchmarks import results, timing
from benchmarks.suites import SUITES


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--json", type=Path, default="build/benchmarks.json", help="%(default)s")
    parser.add_argument(
        "--no-peers", dest="peers", action="store_false", help="time Longwave alone"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    return options


def main() -> None:
    options = parse_options()
    options.json.parent.mkdir(parents=True, exist_ok=True)

    gpu, ceilings = torch.cuda.get_device_name(), timing.measure_ceilings()
    print(f"{gpu}: copy {ceilings.copy_tb_s:.2f} TB/s, matmul {ceilings.matmul_tflops:.0f} TFLOP/s")
    report = {
        "gpu": gpu,
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "ceilings": ceilings._asdict(),
    }

    for suite in options.suites or SUITES:
        results.print_header(suite)
        cases = {}
        for label, contenders in SUITES[suite](options.peers):
            cases[label] = results.measure(contenders, ceilings)
            results.print_results(label, cases[label])
        if not cases:
            continue
        means = results.geometric_means(list(cases.values()))
        results.print_results("geometric mean", means)
        report[suite] = {"cases": cases, "geometric_mean": means}
        options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
