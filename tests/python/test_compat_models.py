"""longwave.compat against FLA's Triton kernels, alone and inside FLA's models."""

from itertools import pairwise

import pytest
import torch
from comba_cases import assert_results_accurate
from compat_cases import COMBA_NAMES, DELTA_NAMES, exact, layer_arguments
from reference.accuracy import COMBA_LIMITS, relative_error

from longwave import compat

pytest.importorskip("fla.models")

import fla
from triton.runtime.autotuner import Autotuner

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The correction_factor")]

DEVICE, DTYPE = "cuda", torch.bfloat16
SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 256}  # and FLA's default heads
PROMPT, DECODED = 150, 4
LOGIT_LIMIT = 4e-2  # rounding moves the logits by 1e-2, and the wrong order of reading by 7e-2
GRADIENT_LIMIT = 6e-2


@pytest.fixture(autouse=True)
def untuned_kernels(monkeypatch):
    """Compiling each of a kernel's configurations would take minutes; one tells as much."""
    prune = Autotuner.prune_configs
    monkeypatch.setattr(Autotuner, "prune_configs", lambda *args: prune(*args)[:1])
    # FLA does not promise to work on allocations that are full of NaN.
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)


@pytest.fixture(params=["Comba", "GatedDeltaNet"])
def model(request):
    torch.manual_seed(0)
    config = getattr(fla.models, f"{request.param}Config")(**SIZES, fuse_cross_entropy=False)
    model = getattr(fla.models, f"{request.param}ForCausalLM")(config)
    for block in model.model.layers:
        make_sensitive(block.attn)
    return model.to(DEVICE, DTYPE)


@torch.no_grad()
def make_sensitive(layer):
    """FLA's initial weights hide the operator: its inputs are tiny and its keys orthogonal."""
    for convolution in (layer.q_conv1d, layer.k_conv1d, layer.v_conv1d):
        convolution.weight.normal_(std=1.5)
    layer.k_proj.weight[torch.arange(layer.key_dim) % layer.head_k_dim >= 16] = 0
    layer.A_log.copy_(torch.linspace(-5, 0, layer.num_v_heads))  # memories of 200 tokens to 1
    layer.dt_bias.zero_()


@pytest.fixture
def tokens():
    generator = torch.Generator().manual_seed(1)
    return torch.randint(SIZES["vocab_size"], (2, PROMPT + DECODED), generator=generator).to(DEVICE)


@pytest.mark.parametrize("name", [COMBA_NAMES[1], DELTA_NAMES[1]])
def test_results_are_those_of_flas_kernels(name):
    arguments = layer_arguments(name, 90, bounds=[0, 70, 90], dtype=torch.float32, device=DEVICE)
    got, want = (getattr(module, name)(**arguments) for module in (compat, fla.ops))
    assert_results_accurate(got, want, COMBA_LIMITS[torch.float32])


@torch.no_grad()
def cached_logits(model, tokens, mask=None):
    """Those of the prompt, then those of each token after it."""
    logits, cache = [], None
    for first, end in pairwise([0, *range(PROMPT, PROMPT + DECODED + 1)]):
        seen = None if mask is None else mask[:, :end]
        output = model(tokens[:, first:end], seen, past_key_values=cache, use_cache=True)
        logits.append(output.logits)
        cache = output.past_key_values
    return logits


def assert_agree(got, want):
    errors = list(map(relative_error, got, want))
    print("errors of the prompt and of each token:", *(f"{error:.1e}" for error in errors))
    assert all(error < LOGIT_LIMIT for error in errors), errors


def test_prefill_and_decoding_agree_with_the_unpatched_model(model, tokens):
    want = cached_logits(model.eval(), tokens)
    with compat.patch(fallback=False):
        got = cached_logits(model, tokens)
        # With a mask, as `generate` passes one, the layers pack the batch by cu_seqlens.
        got_packed = cached_logits(model, tokens, torch.ones_like(tokens))
    assert not torch.equal(got[0], want[0]), "the patch changed nothing"
    assert_agree(got, want)
    assert_agree(got_packed, want)


def test_a_training_step_follows_the_exact_gradients(model, tokens, monkeypatch):
    """FLA's own backward pass is no measure: it refuses to run on Hopper with Triton 3.6."""
    weights = dict(model.train().named_parameters())

    def loss_and_gradients():
        loss = model(tokens, labels=tokens).loss
        return loss.item(), torch.autograd.grad(loss, list(weights.values()))

    with monkeypatch.context() as context:
        context.setattr(fla.layers.comba, COMBA_NAMES[0], rounded(exact(COMBA_NAMES[0])))
        context.setattr(fla.layers.gated_deltanet, DELTA_NAMES[0], rounded(exact(DELTA_NAMES[0])))
        _, want = loss_and_gradients()
    with compat.patch(fallback=False):
        loss, got = loss_and_gradients()
        for weight, gradient in zip(weights.values(), got, strict=True):
            weight.grad = gradient
        torch.optim.Adam(weights.values(), lr=1e-3).step()
        later_loss, _ = loss_and_gradients()

    errors = dict(zip(weights, map(relative_error, got, want), strict=True))
    print(f"largest error {max(errors.values()):.1e}; loss {loss:.2f}, then {later_loss:.2f}")
    assert all(error < GRADIENT_LIMIT for error in errors.values()), errors
    assert later_loss < loss - 0.1


def rounded(function):
    return lambda **arguments: (function(**arguments)[0].to(DTYPE).contiguous(), None)
