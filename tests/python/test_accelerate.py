"""Accelerated models against transformers' own PyTorch path, which runs in fp32 on the CPU."""

import contextlib
import copy
import inspect
import pickle

import pytest
import torch
from layer_cases import SIZES, accelerated, random_tokens, sharded_gradients, small_model
from processes import Processes
from reference.accuracy import relative_error
from torch.utils._python_dispatch import TorchDispatchMode

from longwave.compat import accelerate

transformers = pytest.importorskip("transformers")

LIMIT = 2e-4
ROLLS_BACK = hasattr(transformers.Cache, "get_recurrent_states_to_keep")


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    """Where FLA is installed, transformers wraps its own functions to call FLA's."""
    for name in ("qwen3_next", "qwen3_5", "qwen3_5_moe"):
        module = pytest.importorskip(f"transformers.models.{name}.modeling_{name}")
        for function in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
            monkeypatch.setattr(module, function, inspect.unwrap(getattr(module, function)))


@pytest.fixture(params=["Qwen3_5", "Qwen3Next"])
def plain(request):
    return small_model(request.param)


@pytest.fixture
def fast(plain, device):
    return accelerated(plain).to(device)


def assert_agree(got, want, limit=LIMIT):
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        errors = {name: relative_error(got[name].cpu(), want[name].cpu()) for name in want}
        assert all(error < limit for error in errors.values()), errors
    else:
        assert got.shape == want.shape
        assert relative_error(got.cpu(), want.cpu()) < limit


def call(model, tokens, **options):
    moved = {name: x.to(model.device) if torch.is_tensor(x) else x for name, x in options.items()}
    return model(tokens.to(model.device), **moved)


def gradients(model, logits):
    weights = {name: x for name, x in model.named_parameters() if x.requires_grad}
    found = torch.autograd.grad(logits.float().sin().sum(), weights.values(), allow_unused=True)
    pairs = zip(weights, found, strict=True)
    return {"logits": logits.detach()} | {name: x for name, x in pairs if x is not None}


def trained(model, tokens, **options):
    return gradients(model, call(model.train(), tokens, **options).logits)


@pytest.mark.parametrize("kind", ["Qwen3_5", "Qwen3Next", "Qwen3_5Moe", "multimodal"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_training(kind, checkpoints, device):
    plain, tokens = small_model(kind), random_tokens(2, 70)
    fast = accelerated(plain).to(device)
    if checkpoints:
        fast.gradient_checkpointing_enable()
    assert_agree(trained(fast, tokens), trained(plain, tokens))


@pytest.mark.parametrize("mode", ["autocast", "bf16", "fp16"])
def test_a_layer_trains_in_16_bits(plain, mode, device):
    dtype = torch.float16 if mode == "fp16" else torch.bfloat16
    exact = plain.to(dtype).float().model.layers[0].linear_attn
    layer = accelerated(plain).to(device).model.layers[0].linear_attn
    x = torch.randn(2, 70, 32, dtype=dtype)
    with torch.autocast(device, dtype, enabled=mode == "autocast"):
        y = layer(x.to(device).float()) if mode == "autocast" else layer.to(dtype)(x.to(device))
    assert y.dtype == dtype
    limit = 10 * torch.finfo(dtype).eps
    assert_agree(gradients(layer, y), gradients(exact, exact(x.float())), limit)


@pytest.mark.parametrize("order", ["adapters first", "accelerate first"])
def test_lora(plain, order, device):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(copy.deepcopy(model), config)

    fast = accelerated(adapted(plain)) if order == "adapters first" else adapted(accelerated(plain))
    tokens = random_tokens(2, 30)
    want = trained(adapted(plain), tokens)
    assert any("in_proj_qkv" in name for name in want)
    assert_agree(trained(fast.to(device), tokens), want)


@pytest.mark.parametrize("given", ["position_ids", "cu_seq_lens_q", "both"])
@pytest.mark.parametrize("rows", [1, 2])
def test_packed_samples_train_as_they_do_alone(plain, fast, given, rows):
    lengths = [30, 1, 4, 2, 33]
    tokens = random_tokens(1, sum(lengths))
    alone = [plain(x).logits for x in tokens.split(lengths, 1)]
    want = gradients(plain, torch.cat(alone, dim=1).view(rows, 70 // rows, -1))
    options = {
        "position_ids": torch.cat([torch.arange(n) for n in lengths]).view(rows, -1),
        "cu_seq_lens_q": torch.tensor([0, *lengths]).cumsum(0).int(),
    }
    options = options if given == "both" else {given: options[given]}
    if rows == 2:
        fast.gradient_checkpointing_enable()
    assert_agree(trained(fast, tokens.view(rows, -1), **options), want)


@torch.no_grad()
def test_the_positions_of_padding_start_no_sample(plain, fast):
    tokens, mask = random_tokens(2, 20), torch.ones(2, 20, dtype=torch.long)
    mask[0, :3] = mask[1, 8:11] = 0
    options = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask}
    got, want = (call(model, tokens, **options) for model in (fast, plain))
    assert_agree(got.logits.cpu()[mask == 1], want.logits[mask == 1])
    assert got.past_key_values is not None


def test_a_cache_refuses_a_packed_batch(fast):
    cache = transformers.DynamicCache(config=fast.config)
    bounds = torch.tensor([0, 3, 9])
    with pytest.raises(ValueError, match=r"^cu_seq_lens_q: expected"):
        call(fast, random_tokens(1, 9), past_key_values=cache, cu_seq_lens_q=bounds)
    assert not cache.has_previous_state(0)


def generate(model, tokens, **options):
    torch.manual_seed(0)
    tokens = tokens.to(model.device)
    options |= {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 6}
    return model.generate(tokens, attention_mask=(tokens != 0).long(), **options)


def assert_generate_alike(got, want):
    assert torch.equal(got.sequences.cpu(), want.sequences.cpu())
    assert_agree(torch.stack(got.logits), torch.stack(want.logits))


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["greedy", "beams", "static"],
)
def test_generation_from_a_left_padded_batch(plain, fast, options):
    tokens = random_tokens(3, 20)
    tokens[1, :18] = tokens[2, :5] = 0
    assert_generate_alike(generate(fast, tokens, **options), generate(plain, tokens, **options))


def test_sampling(plain):
    tokens = random_tokens(2, 2)
    got, want = (generate(model, tokens, do_sample=True) for model in (accelerated(plain), plain))
    assert_generate_alike(got, want)


def test_a_second_turn_on_a_kept_cache(plain, fast):
    def second_turn(model):
        first = generate(model, random_tokens(2, 10), suppress_tokens=[0])
        tokens = torch.cat([first.sequences.cpu(), random_tokens(2, 12)], dim=1)
        return generate(model, tokens, past_key_values=first.past_key_values)

    assert_generate_alike(second_turn(fast), second_turn(plain))


@torch.no_grad()
def test_either_model_goes_on_from_the_others_cache(plain):
    tokens, fast = random_tokens(2, 30), accelerated(plain)
    for models in ([plain, fast] * 3, [fast, plain] * 3):
        cache, logits = None, []
        for model, piece in zip(models, tokens.split([2, 1, 1, 12, 13, 1], 1), strict=True):
            output = model(piece, past_key_values=cache)
            cache = output.past_key_values
            logits.append(output.logits)
        assert_agree(torch.cat(logits, dim=1), plain(tokens).logits)
        assert getattr(cache.layers[0], "cumulative_length_linear", 30) == 30


def test_gradients_pass_through_a_cache(plain, fast):
    tokens = random_tokens(2, 20)
    cache = transformers.DynamicCache(config=fast.config)
    pieces = [call(fast, x, past_key_values=cache).logits for x in tokens.split([9, 1, 10], 1)]
    assert_agree(gradients(fast, torch.cat(pieces, dim=1)), trained(plain, tokens))


@pytest.mark.skipif(not ROLLS_BACK, reason="this transformers cannot roll a state back")
@pytest.mark.parametrize("drafts", ["lookup", "assistant"])
def test_assisted_decoding(plain, fast, drafts):
    tokens = random_tokens(1, 6).repeat(1, 3)
    options = {"prompt_lookup_num_tokens": 3}
    if drafts == "assistant":
        options = {"assistant_model": accelerated(small_model("Qwen3_5", seed=1)).to(fast.device)}
    assert_generate_alike(generate(fast, tokens, **options), generate(plain, tokens))


def test_a_static_cache_under_the_compiler(plain, fast):
    torch.compiler.reset()
    tokens = random_tokens(2, 7)
    options = {"backend": "aot_eager"} if fast.device.type == "cpu" else {"mode": "reduce-overhead"}
    config = transformers.CompileConfig(fullgraph=True, **{"mode": None} | options)
    config._compile_all_devices = True
    got = generate(fast, tokens, cache_implementation="static", compile_config=config)
    assert hasattr(fast, "_compiled_call")
    assert_generate_alike(got, generate(plain, tokens))


@pytest.mark.gpu
@torch.no_grad()
def test_decoding_in_a_cuda_graph(plain):
    layer = accelerated(plain).to("cuda", torch.bfloat16).model.layers[0].linear_attn
    prompt, *tokens = torch.randn(2, 9, 32).to("cuda", torch.bfloat16).split([5, 1, 1, 1, 1], 1)
    caches = [transformers.DynamicCache(config=plain.config) for _ in range(2)]
    for cache in caches:
        layer(prompt, cache)
    x, graph = torch.empty_like(tokens[0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, caches[0])
    for token in tokens:
        x.copy_(token)
        graph.replay()
        assert torch.equal(y, layer(x, caches[1]))


def test_packed_training_compiles_as_one_graph(fast):
    torch.compiler.reset()
    fast.config.num_hidden_layers = 1
    tokens = random_tokens(1, 20)
    options = {"position_ids": torch.arange(20)[None] % 13, "use_cache": False}
    want = trained(fast, tokens, **options)
    fast.compile(fullgraph=True, backend="aot_eager")
    assert_agree(trained(fast, tokens, **options), want)


def test_an_exported_layer_has_the_right_gradient(plain):
    layer, x = accelerated(plain).model.layers[0].linear_attn, torch.randn(2, 9, 32)
    exported = torch.export.export(layer, (x,)).module()
    assert_agree(gradients(exported, exported(x)), gradients(layer, layer(x)))


def test_fsdp2_on_two_ranks():
    tokens = random_tokens(2, 20)
    with contextlib.closing(Processes(2)) as processes:
        for plain in map(small_model, ["Qwen3_5", "Qwen3Next"]):
            jobs = [(accelerated(plain), row[None]) for row in tokens]
            got, _ = processes.run(sharded_gradients, jobs)
            plain.train()(tokens, labels=tokens).loss.backward()
            assert_agree(got, {name: weight.grad for name, weight in plain.named_parameters()})


@torch.no_grad()
def test_saved_weights_load_in_plain_transformers(plain, tmp_path):
    accelerated(plain).save_pretrained(tmp_path)
    loaded, tokens = type(plain).from_pretrained(tmp_path), random_tokens(1, 9)
    assert type(loaded.model.layers[0].linear_attn) is type(plain.model.layers[0].linear_attn)
    assert torch.equal(loaded(tokens).logits, plain(tokens).logits)


@torch.no_grad()
def test_weights_that_a_device_map_offloads(plain, tmp_path):
    pytest.importorskip("accelerate")
    plain.save_pretrained(tmp_path)
    places = {"model": "disk", "lm_head": "cpu"}
    loaded = type(plain).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path)
    assert accelerate(loaded) == 2
    tokens = random_tokens(1, 9)
    assert torch.equal(loaded(tokens).logits, accelerated(plain)(tokens).logits)


def test_a_copy_is_accelerated_and_a_second_call_changes_nothing(plain):
    fast = accelerated(plain)
    for model in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert accelerate(model) == 0
        assert len(model.model._forward_pre_hooks) == 1


def test_no_tensor_of_tokens_is_copied_between_the_projections(plain):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and not function.is_view and result.numel() > x.numel():
                large.add(function.overloadpacket.__name__)
            return result

    layer, x, large = accelerated(plain).model.layers[0].linear_attn, torch.randn(2, 300, 32), set()
    with Recorder():
        layer(x).sum().backward()
    assert large <= {"mm", "_unsafe_view"}


SPOILERS = {
    "differs in extra": lambda layer: layer.add_module("extra", torch.nn.Identity()),
    "activation": lambda layer: setattr(layer, "activation", "relu"),
    "norm": lambda layer: setattr(layer, "norm", torch.nn.RMSNorm(24)),
    "bias": lambda layer: setattr(layer.conv1d, "bias", torch.nn.Parameter(torch.ones(160))),
    "replaced": lambda layer: setattr(layer, "forward", lambda x: x),
    "Mine": lambda layer: setattr(layer, "__class__", type("Mine", (type(layer),), {})),
}


@pytest.mark.parametrize("reason", SPOILERS)
def test_an_unknown_form_is_refused_by_name_and_nothing_changes(plain, reason):
    first, _, last = (getattr(layer, "linear_attn", None) for layer in plain.model.layers)
    kind = type(first)
    SPOILERS[reason](last)
    with pytest.raises(ValueError, match=r"model\.layers\.2\.linear_attn") as error:
        accelerate(plain)
    assert reason in str(error.value)
    assert type(first) is kind


def test_other_models_are_refused():
    with pytest.raises(ValueError, match="Gated DeltaNet"):
        accelerate(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="OlmoHybridGatedDeltaNet"):
        accelerate(transformers.OlmoHybridForCausalLM(transformers.OlmoHybridConfig(**SIZES)))


def test_the_example_learns_to_count(device):
    assert pytest.importorskip("examples.finetune").main(device) > 0.9
