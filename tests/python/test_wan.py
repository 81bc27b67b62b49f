import pytest
import torch
from examples import wan

RESULTS = {}


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def run(request, device):
    if (device, request.param) == ("cuda", torch.float32):
        pytest.skip("video attention takes fp32 on the CPU only")
    return lambda: wan.main(device, request.param)


@pytest.fixture
def reuse(monkeypatch):
    """Caches a function of the example, which the test leaves intact, by device and dtype."""

    def reuse(name):
        function = getattr(wan, name)

        def cached(model, *args):
            key = name, model.device, model.dtype
            if key not in RESULTS:
                RESULTS[key] = function(model, *args)
            return RESULTS[key]

        monkeypatch.setattr(wan, name, cached)

    return reuse


def test_the_stream_agrees_with_a_block_causal_mask(run, reuse, capsys):
    reuse("streamed")
    reuse("in_one_pass")
    run()
    assert "agrees" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("query_frame", "key_frame"),
    [(-1, 0), (-1, -7), (0, 1), (1, 2)],
    ids=["no sink", "a longer window", "causal within a chunk", "a later chunk"],
)
def test_one_wrong_frame_in_the_mask_is_noticed(
    query_frame, key_frame, run, reuse, device, monkeypatch
):
    reuse("streamed")
    mask = wan.block_causal_mask(device)
    frames = mask.view(wan.FRAMES, wan.FRAME_TOKENS, wan.FRAMES, wan.FRAME_TOKENS)
    frames[query_frame, :, key_frame].logical_not_()
    monkeypatch.setattr(wan, "block_causal_mask", lambda device: mask)
    with pytest.raises(SystemExit, match="disagree"):
        run()


def test_a_last_chunk_placed_one_frame_late_is_noticed(run, reuse, monkeypatch):
    reuse("in_one_pass")
    commit = wan.Stream.commit

    def commit_and_skip(stream):
        commit(stream)
        stream.start += stream.start == wan.FRAMES - wan.CHUNK

    monkeypatch.setattr(wan.Stream, "commit", commit_and_skip)
    with pytest.raises(SystemExit, match="disagree"):
        run()
