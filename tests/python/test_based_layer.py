import pytest
import reference
import torch
from reference import inputs
from reference.accuracy import relative_error

from longwave.nn import BasedLinearAttention

LIMIT = 1e-4


@pytest.fixture
def layer(device):
    torch.manual_seed(0)
    return BasedLinearAttention(768).to(device)


@pytest.fixture
def x(device):
    return inputs.Random(device, seed=0).normal(2, 70, 768)


def test_the_weights_have_the_names_and_shapes_of_fla_checkpoints(layer):
    assert {name: tuple(weight.shape) for name, weight in layer.state_dict().items()} == {
        "q_proj.weight": (192, 768),
        "k_proj.weight": (192, 768),
        "v_proj.weight": (768, 768),
        "o_proj.weight": (768, 768),
    }


def test_output_and_gradients(layer, x):
    leaves = [x.requires_grad_(), *layer.parameters()]
    q, k, v = (f(x).unflatten(2, (12, -1)) for f in (layer.q_proj, layer.k_proj, layer.v_proj))
    exact = layer.o_proj(reference.parallel_based(q, k, v, scale=1.0).flatten(2).float())
    got, want = ([y.detach(), *torch.autograd.grad(y, leaves, x)] for y in (layer(x), exact))
    assert max(map(relative_error, got, want)) <= LIMIT


@torch.no_grad()
def test_decoding_follows_the_forward_pass(layer, x):
    first, state = layer.prefill(x[:, :40])
    second, state = layer.prefill(x[:, 40:66], state)
    rest = [layer.step(token, state) for token in x[:, 66:].split(1, dim=1)]
    assert relative_error(torch.cat([first, second, *rest], dim=1), layer(x)) <= LIMIT


@torch.no_grad()
def test_packed_sequences_equal_a_batch(layer, x):
    bounds = torch.tensor([0, 70, 140], device=x.device)
    packed = layer(x.view(1, 140, 768), cu_seqlens=bounds)
    assert relative_error(packed.view_as(x), layer(x)) <= LIMIT


def test_compiles_under_autocast(layer, x, device):
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.bfloat16):
        outputs = compiled(x), layer(x)
    assert outputs[0].dtype == torch.bfloat16
    got, want = (torch.autograd.grad(y.sum(), layer.q_proj.weight) for y in outputs)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("mode", ["chunk", "fused_chunk"])
def test_every_mode_gives_the_same(mode, layer, x):
    other = BasedLinearAttention(768, mode=mode).to(x.device)
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))


def test_refusals_name_the_argument():
    with pytest.raises(ValueError, match="mode: expected"):
        BasedLinearAttention(768, mode="recurrent")
    with pytest.raises(ValueError, match="num_key_value_heads: expected"):
        BasedLinearAttention(768, num_key_value_heads=4)
    with pytest.raises(ValueError, match="num_heads: expected a divisor"):
        BasedLinearAttention(100)
    with pytest.raises(ValueError, match="x: expected"):
        BasedLinearAttention(24)(torch.zeros(5, 24))


@torch.no_grad()
def test_no_scale_means_that_of_flas_chunk_modes(layer, x):
    theirs = BasedLinearAttention(768, scale=None).to(x.device)
    theirs.load_state_dict(layer.state_dict())
    layer.scale = 16**-0.5
    _, state = theirs.prefill(x[:, :-1])
    assert torch.equal(theirs(x), layer(x))
    assert relative_error(theirs.step(x[:, -1:], state), layer(x)[:, -1:]) <= LIMIT
