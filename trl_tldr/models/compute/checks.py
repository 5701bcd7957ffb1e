"""A fast path is compared with the plain one, on the model and machine at hand, before it is trusted."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from trl_tldr.errors import is_out_of_memory

logger = logging.getLogger(__name__)

NOISE_MARGIN = 4  # a fast path may differ by this many times what one more rounding of the input changes

# For each model and each (path, setting): what was wrong, or None.
_VERDICTS: WeakKeyDictionary[nn.Module, dict[tuple[str, Hashable], str | None]] = WeakKeyDictionary()


def is_verified(model: nn.Module, path: str, setting: Hashable, check: Callable[[], None]) -> bool:
    """Run `check` the first time that a path is wanted for this model and setting. If it raises, warn once."""
    verdicts = _VERDICTS.setdefault(model, {})
    if (path, setting) not in verdicts:
        record(model, path, setting, run_check(model, check))
    return verdicts[path, setting] is None


def record(model: nn.Module, path: str, setting: Hashable, fault: str | None) -> None:
    if fault and not any(path in failed_paths(other) for other in _VERDICTS if type(other) is type(model)):
        logger.warning(
            "The fast path '%s' failed its check on %s, so the next one runs in its place: %s. Results are not "
            "affected. `trl_tldr doctor` says more.",
            *(path, type(model).__name__, fault),
        )
    _VERDICTS[model][path, setting] = fault


def failed_paths(model: nn.Module) -> dict[str, str]:
    return {path: fault for (path, _), fault in _VERDICTS.get(model, {}).items() if fault}


def run_check(model: nn.Module, check: Callable[[], None]) -> str | None:
    """What a check raises. It leaves the random numbers of training as they were."""
    device = next(model.parameters()).device
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            check()
    except Exception as error:
        if is_out_of_memory(error):  # no fault of the path's, and the caller may try again with less
            raise
        return described(error)
    finally:
        torch.clear_autocast_cache()  # it would hand the next pass weights that were cast without a gradient
    return None


def described(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    return cause if isinstance(error, Mismatch) else f"{type(error).__name__}: {cause}"


class Mismatch(Exception):
    pass


def require_same(
    fast: dict[str, Tensor], plain: Callable[[float], dict[str, Tensor]], device: torch.device, dtype: torch.dtype
) -> None:
    """Compare named outputs and gradients.

    How far rounding carries depends on the model: the small Pythias turn one bit of bf16 into tens of percent. So
    `plain` runs twice, once with its input off by the relative amount that it is given.
    """
    # A GPU may multiply fp32 in TF32, which has the 10 bits of fp16.
    rounding = max(torch.finfo(dtype).eps, 2**-10 if device.type == "cuda" else 2**-14)
    expected, perturbed = plain(0.0), plain(rounding)
    for name, value in expected.items():
        error, noise = (_distance(other[name], value) for other in (fast, perturbed))
        if not error <= (allowed := NOISE_MARGIN * max(noise, rounding)) and value.isfinite().all():
            raise Mismatch(
                f"its {name} differ from the plain path's by {error:.2%}, and rounding explains {allowed:.2%}"
            )


def perturb(values: Tensor, amount: float) -> Tensor:
    """Move each value up or down by this share of itself."""
    return values * (1 + amount * noise_like(values).sign()) if amount else values


@contextmanager
def shaken_embeddings(model: Any, amount: float) -> Iterator[None]:
    with model.get_input_embeddings().register_forward_hook(lambda _, __, output: perturb(output, amount)):
        yield


def noise_like(values: Tensor, seed: int = 0) -> Tensor:
    return torch.randn(values.shape, generator=torch.Generator().manual_seed(seed)).to(values)


def _distance(ours: Tensor, expected: Tensor) -> float:
    gap, size = (part.detach().float().norm().item() for part in (ours.float() - expected.float(), expected))
    return gap / max(size, 1e-30)
