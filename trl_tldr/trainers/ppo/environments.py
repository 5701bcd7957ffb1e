"""From a trainer's `tools` and `environment_factory` to the environment of its task."""

from collections.abc import Mapping
from typing import Any

from datasets import Dataset

from trl_tldr.errors import UserError
from trl_tldr.rollouts.environment import EMPTY_PROMPT, Environment
from trl_tldr.trainers.ppo.config import PPOConfig


def environment_of(tools: Any, factory: Any, args: PPOConfig, tokenizer: Any) -> Environment | None:
    """A recipe's stage passes a finished `Environment` as the `factory`."""
    if not tools and factory is None:
        for name in ("max_turns", "max_tool_calling_iterations", "tool_timeout"):
            if hasattr(args, name) and args.is_set(name):
                raise UserError(f"`{name}` has no effect without `tools` or an `environment_factory`. Leave it out.")
        return None
    if args.stop_token == "never":
        raise UserError("`stop_token` is 'never', so no turn would end and no tool would answer. Leave it out.")
    if isinstance(factory, Environment):
        return factory
    return Environment(tokenizer, tools or (), factory, args.max_turns, args.tool_timeout)


def prompts_for(dataset: Any, factory: Any, has_length: bool, rows: int) -> Any:
    """Without a dataset, each `reset` gives the whole prompt.

    Args:
        has_length: The config says how long training is.
    """
    if dataset is not None or factory is None:
        return dataset
    if isinstance(factory, Mapping):
        raise UserError("Several environments need a `train_dataset`, whose column `environment` chooses among them.")
    if not has_length:
        raise UserError("Without a `train_dataset` there are no epochs. Set `max_steps`.")
    return Dataset.from_dict({"prompt": [EMPTY_PROMPT] * rows})
