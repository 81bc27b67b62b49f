"""The shapes that are timed. A suite makes its cases one at a time, to spare memory."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from reference import inputs

from benchmarks import based, clip, comba, layers, models, serving, timing, video
from benchmarks.contenders import Cases, Contender
from longwave.nn import BasedLinearAttention

LinearShape = tuple[int, int, int, int, int]  # B, T, H, K, V
VideoShape = tuple[list[int], int, int, int, int]  # cached frames of each request, CQ, S, NH, D

COMBA = [
    (3, 6144, 32, 128, 128),
    (2, 12288, 24, 128, 128),
    (4, 8192, 32, 128, 128),
    (2, 8192, 16, 128, 128),
    (4, 4096, 16, 64, 128),
]
COMBA_MODELS = [(4, 4096, 6, 256, 512), (8, 2048, 4, 256, 256), (1, 32768, 8, 128, 128)]
COMBA_LENGTH = [
    *((2, length, 16, 128, 128) for length in (8192, 81920)),
    *((1, length, 8, 128, 128) for length in (32768, 327680)),
]
COMBA_STEP = [(64, 1, 32, 128, 128)]
GDN = [  # B, T, key heads, value heads
    (4, 4096, 16, 32),
    (1, 8192, 16, 32),
    (1, 8192, 16, 64),
    (1, 8192, 8, 16),
    (1, 32768, 4, 8),
]
SERVE_DECODE = [(64, 1, "fp32"), (256, 1, "fp32"), (256, 1, "bf16"), (64, 4, "fp32")]  # B, T, pool
SERVE_DECODE_SMALL = [(1, 1, "fp32"), (8, 1, "fp32")]
SERVE_PREFILL = [[(1, 8192)], [(64, 128)], [(200, 1), (6, 300), (1, 2000), (1, 4000)]]
SERVE_INVARIANT = [[(16, 2048)], [(1, 8192)]]
SERVE_COMPAT_DECODE = [1, 32, 256]
SERVE_COMPAT_PREFILL = [[(64, 128)], [(512, 16)], [(1, 8065), (127, 1)]]
BASED = [
    *((1, length, 12, 16, 64) for length in (2048, 4096, 8192, 16384)),
    *((1, length, 12, 16, 128) for length in (4096, 8192)),
]
BASED_BATCHES = [
    *((1, length, 12, 16, 64) for length in (128, 256, 4097)),
    *((4, length, 12, 16, 64) for length in (2048, 4096)),
    (1, 4096, 4, 16, 64),
    (16, 4096, 16, 16, 64),
]
BASED_WIDE = [(1, 8192, 12, 32, 64)]
BASED_HOST = [(1, length, 12, 16, 64) for length in (128, 4096, 8192)]
BASED_LAYER = [(batch, length, 768) for batch in (1, 4) for length in (2048, 4096, 8192)]
VIDEO = [
    ([17], 3, 1536, 12, 128),
    ([13, 8], 2, 1536, 10, 128),
    ([13], 4, 1536, 12, 128),
    ([17], 3, 1536, 20, 64),
    ([21, 16], 3, 1024, 12, 128),
]
VIDEO_MODELS = [
    ([18], 3, 1560, 12, 128),
    ([18], 1, 1560, 12, 128),
    ([18], 3, 1560, 40, 128),
    ([24], 8, 880, 24, 128),
]
VIDEO_8BIT_OTHERS = [
    ([24], 3, 1024, 12, 128),
    ([20], 3, 1536, 20, 64),
    ([21], 3, 1560, 6, 256),
    ([32], 4, 256, 16, 128),
]
VIDEO_HISTORY = [([21], 3, 1560, 12, 128), ([210], 3, 1560, 12, 128)]
CLIP = [  # F, S, NH, frames a chunk, teacher forcing
    (21, 1560, 12, 3, False),
    (21, 1560, 12, 1, False),
    (21, 1560, 12, 3, True),
    (32, 880, 24, 8, False),
]


def comba_forward(shapes: list[LinearShape], peers: bool) -> Cases:
    for shape in shapes:
        yield str(shape), comba.forward(inputs.comba(*shape, device="cuda"), peers)


def comba_slow(shapes: list[LinearShape], peers: bool) -> Cases:
    """Small steps and slow gates, so that a token is still felt thousands of tokens later."""
    for shape in shapes:
        args = inputs.comba(*shape, memory=2500, device="cuda")
        yield str(shape), comba.forward(args._replace(beta=args.beta / 50), peers)


def comba_train(peers: bool) -> Cases:
    for shape in COMBA:
        yield str(shape), comba.training(inputs.comba(*shape, memory=100, device="cuda"), peers)


def comba_variant(name: str, args: inputs.CombaInputs, **options: Any) -> Contender:
    return replace(comba.forward(args, peers=False, **options)[0], name=name)


def comba_packed(_peers: bool) -> Cases:
    """The same tokens twice: as sequences of mixed lengths, and as a batch of equal ones."""
    shape = batch, length, *_ = (64, 2048, 32, 128, 128)
    dense = inputs.comba(*shape, device="cuda")
    row = dense._make(x.flatten(0, 1)[None] for x in dense)
    bounds, lengths = [0], random.Random(0)
    while bounds[-1] < batch * length:
        bounds.append(min(bounds[-1] + lengths.randint(256, 4096), batch * length))
    packed = comba_variant("packed", row, cu_seqlens=torch.tensor(bounds, device="cuda"))
    yield f"256 to 4096, or {shape}", [packed, comba_variant("dense", dense)]


def comba_l2norm(_peers: bool) -> Cases:
    for shape in COMBA:
        args = inputs.comba(*shape, device="cuda")
        yield str(shape), [comba_variant("plain", args), comba_variant("l2norm", args, l2norm=True)]


def deltanet_inputs(batch: int, length: int, key_heads: int, heads: int) -> inputs.CombaInputs:
    made = {"values_per_key": heads // key_heads, "memory": 2500, "device": "cuda"}
    return inputs.comba(batch, length, key_heads, 128, 128, **made)._replace(p=None)


def gdn(_peers: bool) -> Cases:
    for shape in GDN:
        yield str(shape), comba.forward(deltanet_inputs(*shape), peers=False, l2norm=True)


def gdn_train(_peers: bool) -> Cases:
    for shape in GDN:
        yield str(shape), [comba.deltanet_training(deltanet_inputs(*shape), l2norm=True)]


def gdn_train_order(_peers: bool) -> Cases:
    lengths = [8192] + [128] * 63
    args = deltanet_inputs(1, sum(lengths), 16, 32)

    def packed(name: str, order: list[int]) -> Contender:
        bounds = torch.tensor([0, *order], device="cuda").cumsum(0)
        return comba.deltanet_training(args, name, l2norm=True, cu_seqlens=bounds)

    yield "8192 and 63 x 128", [packed("ahead", lengths), packed("behind", lengths[::-1])]


def comba_step(_peers: bool) -> Cases:
    for shape in COMBA_STEP:
        batch, _, *head_states = shape
        state = inputs.Random("cuda", seed=1).normal(batch, *head_states)
        yield str(shape), comba.step(inputs.comba(*shape, device="cuda"), state)


def serve_decode(shapes: list[tuple[int, int, str]], _peers: bool) -> Cases:
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
    for batch, tokens, pool in shapes:
        yield f"{batch} x {tokens}, {pool} pool", [serving.decode(batch, tokens, dtypes[pool])]


def serve_host(peers: bool) -> Cases:
    for label, case in serve_decode(SERVE_DECODE_SMALL, peers):
        yield label, [replace(x, clock=timing.time_on_host, least_bytes=0) for x in case]


def describe(prompts: serving.Prompts) -> str:
    return ", ".join(f"{count} x {length}" for count, length in prompts)


def serve_prefill(_peers: bool) -> Cases:
    for prompts in SERVE_PREFILL:
        yield describe(prompts), [serving.prefill(prompts)]


def serve_invariant(_peers: bool) -> Cases:
    """A batch that fills the GPU, and one sequence, which does so only if it is split in time."""
    for prompts in SERVE_INVARIANT:
        default, invariant = serving.prefill(prompts), serving.prefill(prompts, invariant=True)
        case = [replace(default, name="default"), replace(invariant, name="invariant")]
        yield describe(prompts), case


def serve_verify(_peers: bool) -> Cases:
    """A state for each token of a draft, or one state and a replay of the accepted tokens."""
    batch, draft = 64, 4
    replays = [replace(serving.replay(batch, n, draft), name=f"replay {n}") for n in (1, 2, draft)]
    yield f"{batch} x {draft}", [replace(serving.decode(batch, draft), name="each"), *replays]


def serve_compat(peers: bool) -> Cases:
    for order, v_first in {"K first": False, "V first": True}.items():
        for batch in SERVE_COMPAT_DECODE:
            yield f"decode {batch}, {order}", serving.compat_decode(batch, v_first, peers)
        for prompts in SERVE_COMPAT_PREFILL:
            label = f"prefill {describe(prompts)}, {order}"
            yield label, serving.compat_prefill(prompts, v_first, peers)


def based_forward(shapes: list[LinearShape], peers: bool) -> Cases:
    for shape in shapes:
        yield str(shape), based.forward(inputs.based(*shape, device="cuda"), peers)


def based_train(shapes: list[LinearShape], peers: bool) -> Cases:
    for shape in shapes:
        yield str(shape), based.training(inputs.based(*shape, device="cuda"), peers)


def based_fp16(_peers: bool) -> Cases:
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
    for label, make in {"forward": based.forward, "train": based.training}.items():
        for shape in BASED:
            args = {n: inputs.based(*shape, dtype=d, device="cuda") for n, d in dtypes.items()}
            yield f"{shape} {label}", [replace(make(args[n], False)[0], name=n) for n in dtypes]


def based_host(peers: bool) -> Cases:
    for label, case in based_forward(BASED_HOST, peers):
        yield label, [replace(x, clock=timing.time_on_host, least_bytes=0) for x in case]


def based_layer(peers: bool) -> Cases:
    torch.manual_seed(0)
    for shape in BASED_LAYER:
        layer = BasedLinearAttention(shape[2]).to("cuda", torch.bfloat16)
        x = inputs.Random("cuda", seed=0).normal(*shape, dtype=torch.bfloat16)
        yield str(shape), based.layer_training(layer, x, peers)


def video_forward(shapes: list[VideoShape], peers: bool) -> Cases:
    for shape in shapes:
        yield str(shape), video.forward(inputs.video(*shape, device="cuda"), peers)


def video_8bit(shapes: list[VideoShape], _peers: bool) -> Cases:
    for shape in shapes:
        yield str(shape), video.quantized(inputs.video(*shape, device="cuda"))


def video_train(peers: bool) -> Cases:
    for shape in VIDEO_MODELS[:2]:
        yield str(shape), video.training(inputs.video(*shape, device="cuda"), peers)


def video_balance(_peers: bool) -> Cases:
    """The same work twice: all the history in one request, and half of it in each."""
    chunk = (3, 1560, 12, 128)

    def batch(name: str, counts: list[int]) -> Contender:
        args = inputs.video(counts, *chunk, table_width=28, device="cuda")
        return replace(video.forward(args, peers=False)[0], name=name)

    yield f"[0, 28] or [14, 14], {chunk}", [batch("uneven", [0, 28]), batch("even", [14, 14])]


def video_train_all(peers: bool) -> Cases:
    chunk, slots = (3, 1560, 12, 128), 21
    args = inputs.video([slots], *chunk, device="cuda")
    k_pool, v_pool = (pool[:, args.frame_table[0]] for pool in (args.k_cache, args.v_cache))
    args = args._replace(k_cache=k_pool, v_cache=v_pool)
    for cached in (0, 9, 18):
        yield str(([cached], *chunk)), video.flat_training(args, cached, peers)


def video_beside(_peers: bool) -> Cases:
    """On an H100 the other kernel ends after about two thirds of the call."""
    shape = VIDEO_MODELS[0]
    args = inputs.video(*shape, device="cuda")
    for label, make, cycles in [
        ("forward", video.forward, 1_500_000),
        ("train", video.full_training, 6_000_000),
    ]:
        yield f"{shape} {label}", video.alone_and_beside(make(args, False)[0], cycles)


def video_pool(_peers: bool) -> Cases:
    chunk = (1, 64, 8, 64)
    args = inputs.video([32] * 256, *chunk, device="cuda")
    yield f"256 x [32], {chunk}", video.one_pool_or_many(args)


def video_window(_peers: bool) -> Cases:
    shape = VIDEO_MODELS[0]
    yield str(shape), video.half_hidden(inputs.video(*shape, device="cuda"))


def video_small(peers: bool) -> Cases:
    for chunk in [(1, 64, 8, 64), (4, 64, 8, 64)]:
        args = inputs.video([32] * 256, *chunk, device="cuda")
        yield f"256 x [32], {chunk}", video.even_batch(args, peers)


def clips(make: Callable[[inputs.ClipInputs], Contender], _peers: bool) -> Cases:
    for shape in CLIP:
        frames, frame_tokens, heads, chunk, history = shape
        sizes = (1, frames, frame_tokens, heads, 128)
        args = inputs.clip(*sizes, chunk_frames=chunk, history=history, device="cuda")
        yield str(shape), [make(args)]


SUITES: dict[str, Callable[[bool], Cases]] = {
    "comba": partial(comba_forward, COMBA),
    "comba-slow": partial(comba_slow, COMBA),
    "comba-models": partial(comba_slow, COMBA_MODELS),
    "comba-packed": comba_packed,
    "comba-l2norm": comba_l2norm,
    "comba-step": comba_step,
    "comba-length": partial(comba_slow, COMBA_LENGTH),
    "comba-train": comba_train,
    "gdn": gdn,
    "gdn-train": gdn_train,
    "gdn-train-order": gdn_train_order,
    "serve-decode": partial(serve_decode, SERVE_DECODE),
    "serve-decode-small": partial(serve_decode, SERVE_DECODE_SMALL),
    "serve-host": serve_host,
    "serve-prefill": serve_prefill,
    "serve-invariant": serve_invariant,
    "serve-verify": serve_verify,
    "serve-compat": serve_compat,
    "layer-parts": layers.parts,
    "layer-prefill": layers.prefill,
    "layer-train": layers.train,
    "layer-decode": layers.decode,
    "based": partial(based_forward, BASED),
    "based-batches": partial(based_forward, BASED_BATCHES),
    "based-train": partial(based_train, BASED),
    "based-train-batches": partial(based_train, BASED_BATCHES),
    "based-wide": partial(based_forward, BASED_WIDE),
    "based-train-wide": partial(based_train, BASED_WIDE),
    "based-fp16": based_fp16,
    "based-host": based_host,
    "based-layer": based_layer,
    "video": partial(video_forward, VIDEO),
    "video-models": partial(video_forward, VIDEO_MODELS),
    "video-8bit": partial(video_8bit, VIDEO_MODELS),
    "video-8bit-others": partial(video_8bit, VIDEO_8BIT_OTHERS),
    "video-train": video_train,
    "video-train-all": video_train_all,
    "video-balance": video_balance,
    "video-history": partial(video_forward, VIDEO_HISTORY),
    "video-beside": video_beside,
    "video-pool": video_pool,
    "video-window": video_window,
    "video-small": video_small,
    "clip": partial(clips, clip.forward),
    "clip-train": partial(clips, clip.training),
    "fla-models": models.prefills,
}
