"""What the tests of the convolution, the norm and accelerated models share."""

import copy

import pytest
import torch
from reference.accuracy import ROUNDING_LIMITS, relative_error

import longwave

every_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"]
)


def results(function, tensors, d_y, **options):
    """The output, and the gradient of each tensor."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    y = function(*leaves, **options)
    return [y.detach(), *torch.autograd.grad(y, leaves, d_y.to(y))]


def assert_rounded(got, want):
    """Small tensors average few roundings, so they are held to that of one element."""
    assert got.shape == want.shape
    limit = ROUNDING_LIMITS[got.dtype] * (1 if got.numel() > 100 else 10)
    assert torch.equal(got.cpu(), want.cpu().to(got.dtype)) or (
        relative_error(got.cpu(), want.cpu()) < limit
    )


def check_both_passes(ours, exact, tensors, **options):
    x = tensors[0]
    d_y = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x.dtype)
    got = results(ours, tensors, d_y, **options)
    want = results(exact, [x.cpu().double() for x in tensors], d_y, **options)
    assert [y.dtype for y in got] == [y.dtype for y in (x, *tensors)]
    for pair in zip(got, want, strict=True):
        assert_rounded(*pair)
    return got


def layouts(x):
    """`x` as users may hold it: a slice, an unaligned one, channel-major, spread."""
    width = x.shape[-1]
    wide = torch.cat([x * torch.nan, x, x * torch.nan], dim=-1)
    shifted = torch.cat([x[..., :1] * torch.nan, x], dim=-1)
    major = x.movedim(-1, 0).contiguous().movedim(0, -1)
    return [wide[..., width:-width], shifted[..., 1:], major, torch.stack([x, -x], dim=-1)[..., 0]]


VOCABULARY = 50
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "initializer_range": 0.2,
    "eos_token_id": None,
    "pad_token_id": 0,
}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}


def small_model(kind, seed=0):
    """With random weights, and heads that remember from one token to hundreds."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    if kind == "Qwen3Next":
        config = transformers.Qwen3NextConfig(**SIZES, mlp_only_layers=[0, 1, 2])
    elif kind == "Qwen3_5Moe":
        config = transformers.Qwen3_5MoeTextConfig(**SIZES, **EXPERTS)
    else:
        config = transformers.Qwen3_5TextConfig(**SIZES)
    if kind == "multimodal":
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        config = transformers.Qwen3_5Config(text_config=config.to_dict(), vision_config=vision)
        model = transformers.Qwen3_5ForConditionalGeneration(config)
    else:
        model = getattr(transformers, f"{kind}ForCausalLM")(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.linspace(-5, 0, len(weight))
        elif name.endswith(("dt_bias", "linear_attn.norm.weight")):
            weight.data = torch.rand_like(weight) + 0.5
    return model.eval()


def accelerated(model):
    model = copy.deepcopy(model)
    assert longwave.compat.accelerate(model) == 2
    return model


def random_tokens(*shape):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(2))


def sharded_gradients(model, tokens):
    """Runs on each rank. Returns the whole gradients, averaged over the ranks."""
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model.train()(tokens, labels=tokens).loss.backward()
    return {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}
