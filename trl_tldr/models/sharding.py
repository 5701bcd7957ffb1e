"""Models whose weights ZeRO-3 or FSDP has divided among the processes."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import patch_environment
from torch import Tensor, distributed, nn
from transformers.integrations import deepspeed as deepspeed_integration


def is_sharded(model: nn.Module) -> bool:
    """If so, a weight exists only inside its own module's forward, which all processes must enter together."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return False  # sampling asks at every token, and the search below walks every module
    return hasattr(next(model.parameters(), None), "ds_id") or any(map(_is_fsdp_unit, model.modules()))


def _is_fsdp_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "reshard")


def unsharded_weights(model: nn.Module, names: Container[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """The model's state, or these parts of it, gathered by all processes together. Tied weights come once."""
    seen = set()
    for name, weight in model.state_dict(keep_vars=True).items():
        if id(weight) not in seen and (names is None or name in names):
            seen.add(id(weight))
            yield name, _gathered(weight)


def _gathered(weight: Any) -> Tensor:
    if hasattr(weight, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([weight]):
            return weight.detach().clone()
    return weight.detach().full_tensor() if hasattr(weight, "full_tensor") else weight.detach()


def unshard(model: nn.Module) -> None:
    """Undo the division that ZeRO-3's `zero3_init_flag` makes on loading."""
    shards = [weight for weight in model.parameters() if hasattr(weight, "ds_id")]
    unsharded = {shard: nn.Parameter(_gathered(shard), shard.requires_grad) for shard in shards}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, unsharded.get(weight, weight))


@contextmanager
def loading_unsharded() -> Iterator[None]:
    """Under a sharding launcher, transformers would give each process a part of every model, or none of it."""
    config = deepspeed_integration._hf_deepspeed_config_weak_ref
    deepspeed_integration.unset_hf_deepspeed_config()
    try:
        with patch_environment(fsdp_cpu_ram_efficient_loading="false"):
            yield
    finally:
        deepspeed_integration._hf_deepspeed_config_weak_ref = config
