"""One compiled graph for each kind of layer, whatever the size of a pass."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from trl_tldr.models.compute.checks import described, is_verified, perturb, record, require_same
from trl_tldr.models.inspection import computes_in, evaluation_mode, has_dropout, once_per_model

COMPILED = "compiled layers"
MOST_GRAPHS = 64  # roles, precisions and windows each need their own

Compiler = tuple[str | Callable[..., Any], str | None]  # the backend and mode of `torch.compile`


def compiled_if_verified(
    backbone: nn.Module,
    compiler: Compiler,
    layer: nn.Module,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Callable[..., Any]:
    """What to call for this layer in this pass, and again if a checkpoint recomputes it."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException  # slow to import

    compiled, setting = partial(_run_compiled, compiler, layer), (compiler, _kind_of(layer), torch.is_grad_enabled())
    if not is_verified(backbone, COMPILED, setting, partial(_check_compiled, compiled, layer, forward, args, kwargs)):
        return forward
    chosen: Callable[..., Any] = compiled

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*args, **kwargs)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:  # a further graph did not compile
            record(backbone, COMPILED, setting, described(error))
        chosen = forward
        return forward(*args, **kwargs)

    return run


@once_per_model
def _kind_of(layer: nn.Module) -> tuple[type, ...]:
    return tuple(map(type, layer.modules()))


def _forward_of_class(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


@cache
def _compiled(backend: Any, mode: str | None) -> Callable[..., Any]:
    """The layer is an argument, so all of a kind share one graph."""
    return torch.compile(_forward_of_class, backend=backend, mode=mode, dynamic=True, fullgraph=True)


def _run_compiled(compiler: Compiler, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    from torch._dynamo import config as dynamo
    from torch.fx.experimental import _config as shapes

    # With duck shapes, two sizes that happen to be equal in the first pass would be taken to stay so.
    with (
        dynamo.patch(cache_size_limit=MOST_GRAPHS, optimize_ddp=False, specialize_float=True),
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        return _compiled(*compiler)(layer, args, kwargs)


def _check_compiled(
    compiled: Callable[..., Any], layer: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """On the first real input, because the compiler tunes its kernels to the sizes that it first sees."""

    def measure(function: Callable[..., Any], amount: float = 0.0) -> dict[str, Tensor]:
        states = perturb(args[0].detach(), amount).requires_grad_(args[0].requires_grad)
        output = function(states, *args[1:], **kwargs)
        output = output[0] if isinstance(output, tuple) else output
        if not output.requires_grad:
            return {"outputs": output}
        sources = [source for source in (states, *layer.parameters()) if source.requires_grad]
        gradients = torch.autograd.grad(output, sources, output.detach().sign(), materialize_grads=True)
        return {"outputs": output.detach(), "gradients": torch.cat([part.flatten().float() for part in gradients])}

    with evaluation_mode(layer) if has_dropout(layer) else nullcontext():
        require_same(measure(compiled), partial(measure, forward), *computes_in(layer))
