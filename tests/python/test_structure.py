"""The rules of docs/kernels/README.md, and the links between the pages."""

import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = [p for p in (ROOT / "src").rglob("*") if p.suffix in (".h", ".cuh", ".cpp", ".cu")]
SHARED = {"common", "cpu", "device", "quantized", "runtime", "longwave"}


def included_folders():
    folders = defaultdict(set)
    for source in SOURCES:
        own = source.parent.relative_to(ROOT / "src")
        includes = re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE)
        folders[own] |= {Path(name).parent for name in includes} - {own}
    return folders


def test_folders_form_no_cycle():
    order = list(TopologicalSorter(included_folders()).static_order())
    assert order.index(Path("device")) < order.index(Path("comba/chunk/sm90"))


def test_operators_do_not_include_each_other():
    for own, others in included_folders().items():
        assert {folder.parts[0] for folder in others} <= SHARED | {own.parts[0]}, own


def test_no_header_has_a_using_directive():
    headers = [p for p in SOURCES if p.suffix in (".h", ".cuh")]
    assert [p for p in headers if "using namespace" in p.read_text()] == []


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page}: {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page}: {path}#{anchor}"
