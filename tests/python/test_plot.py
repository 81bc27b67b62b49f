"""The README's picture is drawn from the benchmark's JSON."""

import json
import sys

import pytest
from benchmarks import plot


def write_run(path, suite, **time_ratios):
    results = {
        name: {"time_ratio": ratio, "of_copy": 0.9 / ratio, "of_matmul": 0.9 / ratio}
        for name, ratio in {"longwave": 1, **time_ratios}.items()
    }
    run = {"gpu": "some GPU", "ceilings": {"copy_tb_s": 3, "matmul_tflops": 800}}
    path.write_text(json.dumps(run | {suite: {"cases": {"(1, 2)": results}}}))
    return path


def draw(monkeypatch, *paths):
    monkeypatch.setattr(sys, "argv", ["plot", *map(str, paths)])
    plot.main()


def test_labels_give_the_gain_over_the_best_peer(tmp_path, monkeypatch):
    runs = [
        write_run(tmp_path / "a.json", "comba", fla=4.5),
        write_run(tmp_path / "b.json", "based"),
        write_run(tmp_path / "c.json", "video", cudnn=1.3, flash=2.5),
    ]
    draw(monkeypatch, *runs, tmp_path / "speed.svg")
    text = (tmp_path / "speed.svg").read_text().replace("\N{MULTIPLICATION SIGN}", " times")
    assert [f">{gain} times<" in text for gain in (4.5, 1.3, 2.5)] == [True, True, False]
    assert "some GPU" in text


def test_a_missing_suite_is_named(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        draw(monkeypatch, write_run(tmp_path / "a.json", "comba"), tmp_path / "speed.svg")
    assert "no file has the suites based, video" in capsys.readouterr().err
