"""Makes the Gated DeltaNet layers of a transformers model run on Longwave."""

from functools import cache
from importlib import import_module
from typing import Any

from torch.nn import Module

from longwave.compat import _qwen
from longwave.compat._fla_comba import MAX_KEY_DIM, MAX_VALUE_DIM
from longwave.compat._packing import pass_bounds

_SHARED_PARTS = {"A_log", "dt_bias", "conv1d", "norm", "out_proj"}
_QWEN3_5_PARTS = _SHARED_PARTS | {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}
_PARTS = {
    "Qwen3NextGatedDeltaNet": _SHARED_PARTS | {"in_proj_qkvz", "in_proj_ba"},
    "Qwen3_5GatedDeltaNet": _QWEN3_5_PARTS,
    "Qwen3_5MoeGatedDeltaNet": _QWEN3_5_PARTS,
}
_SILU = ("silu", "swish")


def accelerate(model: Module) -> int:
    """Makes every Gated DeltaNet layer of a transformers model run on Longwave, in place.

    It knows Qwen3-Next and Qwen3.5, with their MoE and multimodal forms. Parameters, `state_dict`,
    caches, and hooks and adapters on the projections stay the model's own.

    Returns:
        The number of layers changed. A second call changes none.

    Raises:
        ValueError: the model has no such layer, or one of another form. Nothing has then changed.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    layers = {name: module for name, module in model.named_modules() if _is_delta_net(module)}
    if not layers:
        raise ValueError(f"model: expected Gated DeltaNet layers, {type(model).__name__} has none")
    layers = {name: layer for name, layer in layers.items() if not isinstance(layer, _Accelerated)}
    for name, layer in layers.items():
        if reason := _unknown_form(layer):
            raise ValueError(
                "model: expected Gated DeltaNet layers of Qwen3-Next's or Qwen3.5's form, got "
                f"{type(layer).__name__} at {name!r}, {reason}"
            )
    for layer in layers.values():
        original: Any = type(layer)
        layer.__class__ = _accelerated(original)
        if "_old_forward" in vars(layer):  # what the hooks of a `device_map` call
            vars(layer)["_old_forward"] = type(layer).forward.__get__(layer)
    paths = [name.split(".") for name in layers]
    for owner in {".".join(path[:-3]) for path in paths if path[-3:-2] == ["layers"]}:
        model.get_submodule(owner).register_forward_pre_hook(pass_bounds, with_kwargs=True)
    return len(layers)


def _is_delta_net(module: Module) -> bool:
    return any(base.__name__.endswith("GatedDeltaNet") for base in type(module).__mro__)


def _unknown_form(layer: Any) -> str | None:
    """What tells a layer from those that `_qwen.forward` computes."""
    kind = type(layer)
    if kind.__name__ not in _PARTS or not kind.__module__.startswith("transformers.models."):
        return f"a class of {kind.__module__}"
    parts = {*layer._modules, *layer._parameters, *layer._buffers}
    if different := parts ^ _PARTS[kind.__name__]:
        return f"which differs in {', '.join(sorted(different))}"
    forward = vars(layer).get("_old_forward", layer.forward)
    hooked = "_old_forward" in vars(layer)
    if getattr(forward, "__func__", None) is not kind.forward or hooked != hasattr(
        layer, "_hf_hook"
    ):
        return "whose forward method has been replaced"
    if layer.activation not in _SILU or getattr(layer.norm, "activation", None) not in _SILU:
        return "whose convolution or norm has another activation than SiLU"
    if not hasattr(layer.norm, "variance_epsilon"):
        return f"whose norm is a {type(layer.norm).__name__}"
    if layer.conv1d.bias is not None or not 2 <= layer.conv1d.weight.shape[-1] <= 4:
        return "whose convolution has a bias, or a width outside 2 to 4"
    if layer.head_k_dim > MAX_KEY_DIM or layer.head_v_dim > MAX_VALUE_DIM:
        return f"whose heads are wider than K = {MAX_KEY_DIM} or V = {MAX_VALUE_DIM}"
    return None


class _Accelerated:
    """The first base of an accelerated layer's class. The second is transformers' class."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle would look the class up by its name.
        return _new_layer, (type(self).__bases__[1],), vars(self)


def _new_layer(original: Any) -> Any:
    return object.__new__(_accelerated(original))


@cache
def _accelerated(original: type) -> type:
    """It keeps the name, by which transformers and FSDP choose the modules to keep whole."""
    # The two modules are not called, so the hooks that fetch offloaded weights need a reminder.
    hooks = import_module("transformers.integrations.accelerate").force_accelerate_hooks
    members = {"forward": hooks(["conv1d", "norm"])(_qwen.forward), "__module__": __name__}
    return type(original.__name__, (_Accelerated, original), members)
