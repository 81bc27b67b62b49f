import pytest
from examples import serve

import longwave


def test_every_request_agrees_with_a_plain_call(device, capsys):
    counts = serve.main(device, serve.SMALL)
    assert "agrees" in capsys.readouterr().out
    for event in (
        "tokens decoded beside prompts",
        "prefixes reused",
        "rows of padding",
        "guesses accepted",
        "guesses rejected",
    ):
        assert counts[event] > 0, event


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        ("comba_prefill", "has_state"),
        ("comba_prefill", "checkpoints"),
        ("comba_step", "write_indices"),
    ],
)
def test_an_ignored_argument_is_noticed(function, argument, device, monkeypatch):
    call = getattr(longwave, function)
    monkeypatch.setattr(longwave, function, lambda **kwargs: call(**kwargs | {argument: None}))
    with pytest.raises(SystemExit, match="disagree"):
        serve.main(device, serve.SMALL)
