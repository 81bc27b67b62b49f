"""The figures of a case, their means over a suite, and the table that shows both."""

from statistics import geometric_mean

from benchmarks import timing
from benchmarks.contenders import Contender

Figures = dict[str, float]
Results = dict[str, Figures]  # by contender

COLUMNS = {
    "error": ".1e",
    "us": ".1f",
    "tflops": ".0f",
    "of_matmul": ".0%",
    "of_copy": ".0%",
    "extra_mib": ".1f",
    "time_ratio": ".2f",
}
AVERAGED = {"us", "tflops", "of_matmul", "of_copy", "time_ratio"}


def measure(contenders: list[Contender], ceilings: timing.Ceilings) -> Results:
    errors = [contender.check() for contender in contenders]
    timings = contenders[0].clock([contender.call for contender in contenders])
    results = {}
    for contender, error, (p20, us, p80) in zip(contenders, errors, timings, strict=True):
        figures = {"error": error, "us": us, "p20_us": p20, "p80_us": p80}
        figures["extra_mib"] = timing.extra_bytes(contender.call) / 2**20
        figures["time_ratio"] = us / timings[0].median
        if contender.flops:
            figures["tflops"] = contender.flops / us / 1e6
            figures["of_matmul"] = figures["tflops"] / ceilings.matmul_tflops
        if contender.least_bytes:
            figures["of_copy"] = contender.least_bytes / us / 1e6 / ceilings.copy_tb_s
        results[contender.name] = figures
    return results


def geometric_means(cases: list[Results]) -> Results:
    return {
        name: {
            key: geometric_mean(case[name][key] for case in cases)
            for key in figures
            if key in AVERAGED and all(key in case[name] for case in cases)
        }
        for name, figures in cases[0].items()
    }


def print_header(suite: str) -> None:
    print_line(f"\n{suite:42}", "", list(COLUMNS))


def print_results(label: str, results: Results) -> None:
    for name, figures in results.items():
        cells = [
            format(figures[key], spec) if key in figures else "" for key, spec in COLUMNS.items()
        ]
        print_line(label, name, cells)
        label = ""


def print_line(label: str, name: str, cells: list[str]) -> None:
    print(f"{label:42}{name:9}" + "".join(cell.rjust(11) for cell in cells), flush=True)
