"""Prefill of flash-linear-attention's (FLA's) own models, with and without `compat.patch`."""

from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from benchmarks.contenders import Cases, Contender
from longwave import compat

SHAPE = (4, 4096)  # B, T
SIZES = {"num_hidden_layers": 4}  # the rest is FLA's: hidden size 2048, 6 heads, K 256, V 512
LOGIT_LIMIT = 5e-2  # between two models that each round to bf16 throughout


def prefills(peers: bool) -> Cases:
    """The weights are random. Without FLA there is no model, and so no case."""
    if not find_spec("fla"):
        return
    models = import_module("fla.models")
    for kind in ("Comba", "GatedDeltaNet"):
        torch.manual_seed(0)
        config = getattr(models, f"{kind}Config")(**SIZES)
        with torch.device("cuda"):
            model = getattr(models, f"{kind}ForCausalLM")(config).bfloat16().eval()
            tokens = torch.randint(config.vocab_size, SHAPE)
        yield f"{kind}, {SHAPE}", prefill(model, tokens, peers)


def prefill(model: torch.nn.Module, tokens: Tensor, peers: bool) -> list[Contender]:
    """Fills the cache and predicts the next token. Errors are from the unpatched model's logits."""

    @torch.no_grad()
    def unpatched() -> Tensor:
        return model(tokens, use_cache=True, logits_to_keep=1).logits[:, :, None]

    def patched() -> Tensor:
        with compat.patch(fallback=False):
            return unpatched()

    ours = Contender("longwave", patched, unpatched(), LOGIT_LIMIT, checked=lambda logits: logits)
    return [ours, ours.peer("fla", unpatched)] if peers else [ours]
