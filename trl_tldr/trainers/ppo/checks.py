"""What PPO's constructor works out from its arguments, and refuses in them, before any model is touched."""

import logging
from functools import partial
from typing import Any

import torch

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.layouts import prompt_of
from trl_tldr.errors import UserError
from trl_tldr.models.generation.vllm import require_vllm
from trl_tldr.models.weights.quantization import quantization_of
from trl_tldr.objectives.algorithms import DEFAULT_ESTIMATOR, algorithm_of
from trl_tldr.objectives.length import length_only_reward
from trl_tldr.records import TEACHER_ALONE
from trl_tldr.rewards.scorers import FunctionReward, Reward, environment_reward, is_reward_model
from trl_tldr.rewards.sources import GUARD_REWARD, read_reward, read_rewards
from trl_tldr.rollouts.environment import Environment
from trl_tldr.rollouts.episode import Episode
from trl_tldr.rollouts.task import stop_tokens
from trl_tldr.trainers.ppo.config import PPOConfig
from trl_tldr.trainers.ppo.guard import CollapseWatch, Guard
from trl_tldr.trainers.ppo.guard_limits import GuardLimits
from trl_tldr.trainers.ppo.prompts import as_row, first_row, is_streamed

logger = logging.getLogger(__name__)


def derive_sizes(args: PPOConfig, dataset: Any) -> int:
    """Returns the episodes in an epoch. A stream's whole run counts as one."""
    if is_streamed(dataset):
        if args.total_episodes is None and args.max_steps <= 0:
            raise UserError("`train_dataset` is streamed, so it has no epochs. Set `total_episodes` or `max_steps`.")
        if args.dynamic_sampling:
            raise UserError("`dynamic_sampling` draws further prompts at random, which a stream cannot give. Load it.")
        if args.dataloader_num_workers:
            raise UserError("A streamed `train_dataset` is read in order. Set `dataloader_num_workers` to 0.")
    args.derive_sizes(0 if is_streamed(dataset) else len(dataset))
    if args.critic_warmup_steps >= args.num_total_batches:
        logger.warning(
            "`critic_warmup_steps` covers all %d rollouts: the policy will not train.", args.num_total_batches
        )
    return args.num_total_batches * args.batch_size if is_streamed(dataset) else len(dataset) * args.num_generations


def check_sampler(args: PPOConfig, sampler: Any, policy: Any) -> None:
    if sampler is not None and args.use_vllm:
        raise UserError("Both `use_vllm` and `sampler` choose the sampler. Give only one.")
    if sampler is not None and (filters := args.filters.in_use):
        raise UserError(f"Your `sampler` would not be told of `{filters[0]}`. Leave it out, and filter in the sampler.")
    if args.use_vllm:
        require_vllm(quantization_of(policy))


def rewards(
    sources: list[Any],
    tokenizers: Any,
    guard_reward: Any,
    args: PPOConfig,
    tokenizer: Any,
    environment: Environment | None,
) -> list[Reward]:
    """The rewards that train, in the order given and then the environment's own, and last the guard's."""
    given = {source.environment for source in sources if isinstance(source, FunctionReward)}
    own = [environment_reward(name) for name in (environment.reward_names if environment else ()) if name not in given]
    if args.length_reward_target is not None:
        if sources or own:
            raise UserError("`length_reward_target` makes length the only reward, so pass no other.")
        sources = [partial(length_only, args.length_reward_target)]
    weights, tokenizers = args.reward_weights, listed(tokenizers)
    if weights and len(weights) == len(sources):
        weights = [*weights, *[1.0] * len(own)]
    tokenizers = tokenizers and tokenizers + [None] * len(own)
    trained = read_rewards(sources + own, tokenizer, weights, tokenizers) if sources or own else []
    fit_algorithm(args, [reward.name for reward in trained])
    if args.guard_reward_model is None:
        if guard_reward is not None:
            raise UserError("`guard_reward` stands in for `guard_reward_model`, which is not set.")
        return trained
    return [*trained, read_reward(GUARD_REWARD, 0.0, guard_reward or args.guard_reward_model, None, tokenizer)]


def fit_algorithm(args: PPOConfig, rewards: list[str]) -> None:
    """Check the config against the names of the rewards. A teacher without any needs no estimator to be named."""
    if args.dynamic_sampling_reward not in (None, *rewards):
        raise UserError(
            f"`dynamic_sampling_reward` is {args.dynamic_sampling_reward!r}, but the rewards are {', '.join(rewards)}."
        )
    if rewards and "teacher" in args.algorithm.needs:
        raise UserError(
            f"`advantage_estimator` {args.advantage_estimator!r} learns from the teacher alone, and reads no reward. "
            "Choose another, such as 'grpo', to learn from both."
        )
    if rewards:
        return
    if args.teacher is not None and args.advantage_estimator == DEFAULT_ESTIMATOR:
        args.advantage_estimator = TEACHER_ALONE
        try:
            args.check_algorithm()
        except UserError as error:
            raise UserError(f"{error} Or name `advantage_estimator={TEACHER_ALONE!r}` to `PPOConfig.paper`.") from error
    if "teacher" not in args.algorithm.needs or args.reward_weights:
        raise UserError("PPO needs a reward: pass a model or a function as `reward_model`, or as `reward_funcs`.")


def stop_tokens_of(args: PPOConfig, tokenizer: Any, model: Any, dataset: Any, rewards: list[Reward]) -> frozenset[int]:
    """TRL 1.12 sampled past EOS by default. So does a call that it took: PPO on token ids, with one reward model."""
    if args.stop_token == "never":
        return frozenset()
    row, stated = first_row(dataset), [args.stop_token_id, *(args.stop_token_ids or ())]
    has_one_model = [is_reward_model(reward) for reward in rewards if reward.weight] == [True]
    is_trls = args.algorithm == algorithm_of({}) and "input_ids" in row and has_one_model
    at_eos = args.stop_token == "eos" or not (is_trls or args.stop_token_id is not None)
    models_eos = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return stop_tokens(tokenizer, models_eos, stated, at_eos, is_chat=isinstance(prompt_of(row), Chat))


def check_examples(rewards: list[Reward], train_dataset: Any, eval_dataset: Any) -> None:
    """A stream's rows are checked as they are scored."""
    datasets = [train_dataset, *(eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset])]
    for reward in rewards:
        for dataset in datasets:
            if isinstance(reward, FunctionReward) and dataset is not None and not is_streamed(dataset):
                reward.check_examples(as_row(dataset[number]) for number in range(len(dataset)))


def length_only(target: int, episodes: list[Episode]) -> list[float]:
    return length_only_reward(torch.tensor([episode.length for episode in episodes]), target).tolist()


def listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def with_watch(callbacks: list[Any], args: PPOConfig, rewards: list[Reward]) -> list[Any]:
    """One callback watches the rollouts: a guard, or else the plain watch that a guard extends."""
    callbacks = [callback() if callback is Guard else callback for callback in callbacks]
    if args.guard is not None:
        watch = None if args.guard_reward_model is None else GUARD_REWARD
        callbacks.append(Guard(args.guard, GuardLimits.read(args.guard_limits), watch))
    guards, names = [callback for callback in callbacks if isinstance(callback, Guard)], [r.name for r in rewards]
    if len(guards) > 1:
        raise UserError("A run has one guard. Set `guard` in the config or pass a `Guard`, not both.")
    for guard in guards:
        guard.require_fit(args)
        guard.rewards = [reward for reward in rewards if reward.weight]
        if guard.watch not in (None, *names):
            raise UserError(f"The guard is to watch `{guard.watch}`, but the rewards are {', '.join(names)}.")
    return callbacks if guards else [*callbacks, CollapseWatch()]


def refuse_value_head_wrappers(**roles: Any) -> None:
    for name, model in roles.items():
        if hasattr(model, "v_head"):
            raise UserError(
                f"`{name}` is a value-head wrapper, which this trainer does not take. Pass its `pretrained_model` as "
                "the policy, and as the critic a sequence classifier or None."
            )


def require_held(optimizer: Any, policy: Any, critic: Any) -> None:
    held = {weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad}
    if held.isdisjoint(policy.parameters()):
        raise UserError(
            "Your optimizer holds none of the policy's trainable weights. With LoRA, call `get_peft_model` before you "
            "make the optimizer, and pass no `peft_config`."
        )
    if critic is not None and held.isdisjoint(critic.parameters()):
        raise UserError(
            "Your optimizer holds none of the critic's trainable weights, so advantages would come from a critic that "
            "never learns. Add `value_model.parameters()` to it, in a group with `lr=0` if you mean to freeze it."
        )


def check_critic(args: PPOConfig, optimizer: Any, value_model: Any, reward_model: Any) -> None:
    if value_model is not None and not args.has_critic:
        raise UserError("Only GAE has a critic, so this algorithm would not read `value_model`. Pass None.")
    if optimizer is not None and args.critic_learning_rate is not None:
        raise UserError("`critic_learning_rate` cannot change an optimizer that you pass. Set the rate in it.")
    if optimizer is not None and args.has_critic and value_model in (None, reward_model):
        raise UserError(
            "The critic will be a new copy, which your optimizer does not hold. Pass a `value_model` that is not the "
            "reward model itself, and put its parameters in the optimizer."
        )
