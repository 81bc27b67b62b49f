"""Fails if the log of a full build with `-Xptxas=-v` shows a kernel that lost its speed.

ptxas reports serialised wgmma and an ignored setmaxnreg as C75xx info lines, and still succeeds.
"""

import re
import sys
from pathlib import Path

SPILL_BUDGET_BYTES = 64

SPILLS = re.compile(r"Function properties for (\S+)\n *(\d+) bytes stack frame, (\d+) bytes spill")
LOST_OVERLAP = re.compile(r"^.*\bC75\d\d\b.*$", re.MULTILINE)


def find_problems(log: str) -> list[str]:
    problems = LOST_OVERLAP.findall(log)
    kernels = SPILLS.findall(log)
    if not kernels:
        problems.append("the log has no ptxas statistics")
    problems += [
        f"{kernel} spills {spilled} bytes, over the budget of {SPILL_BUDGET_BYTES}"
        for kernel, _, spilled in kernels
        if int(spilled) > SPILL_BUDGET_BYTES
    ]
    problems += [
        f"{kernel} keeps variables in local memory"
        for kernel, stack, spilled in kernels
        if int(stack) > 0 and int(spilled) == 0
    ]
    problems += [
        f"{source} was not compiled"
        for source in Path("src").rglob("*.cu")
        if f"/{source}.o" not in log
    ]
    return problems


if __name__ == "__main__":
    sys.exit("\n".join(find_problems(Path(sys.argv[1]).read_text())) or 0)
