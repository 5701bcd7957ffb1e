"""The settings of PPO and its rivals. Saved runs hold a pickle of `PPOConfig`, so it stays in this module."""

import json
import logging
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from accelerate.utils import parse_flag_from_env
from trl.trainer.base_config import _BaseConfig

from trl_tldr.errors import UserError
from trl_tldr.models.generation.filters import FILTER_FIELDS, Filters
from trl_tldr.objectives import ESTIMATORS
from trl_tldr.objectives.algorithms import DEFAULT_ESTIMATOR, DEFAULT_LOSS, ESTIMATOR_DEFAULTS, Algorithm, algorithm_of
from trl_tldr.rollouts.activity import TOOL_TIMEOUT
from trl_tldr.trainers.config import CommonConfig, option
from trl_tldr.trainers.engines import DistributedBackend, engine_of
from trl_tldr.trainers.ppo.vllm_config import VLLMConfig

logger = logging.getLogger(__name__)

DEFAULT_KL_HORIZON = 10_000

# Inherited fields that have no meaning in PPO or that its loop cannot serve, each with the reason.
REFUSED = {
    "parallelism_config": "it divides episodes among the devices, and no single pass",
    "use_liger_kernel": "it needs the logits that the fused loss skips",
    "auto_find_batch_size": "the batch size is part of the algorithm, and passes fit themselves to the memory",
    "label_smoothing_factor": "it has no labels",
    "neftune_noise_alpha": "noise would make the trained policy differ from the sampled one",
    "bf16_full_eval": "it would round the weights that are being trained",
    "fp16_full_eval": "it would round the weights that are being trained",
}


class _DefaultWord(str):
    """A value that the algorithm has filled in. A copy of the config with another algorithm fills it in anew."""


class _DefaultNumber(float):
    pass


class _DefaultFlag(int):
    """The same for True and False, whose class has no subclasses."""

    def __repr__(self) -> str:
        return repr(bool(self))


_DEFAULT_TYPES: dict[type, type] = {str: _DefaultWord, float: _DefaultNumber, bool: _DefaultFlag}
_PLAIN_TYPES = {marked: plain for plain, marked in _DEFAULT_TYPES.items()}


@dataclass
class PPOConfig(VLLMConfig, _BaseConfig):
    """TRL 1.12's `PPOConfig`, with the paper's details as further fields. `PPOConfig.paper()` turns them on.

    A step is one rollout: for `max_steps`, every interval, the learning-rate schedule and checkpoint names. An episode
    is one response, and batch sizes count episodes.
    """

    learning_rate: float = option(3e-6, "Initial learning rate.")
    max_grad_norm: float = option(0.0, "Clip the joint gradient of policy and critic to this norm; 0 is off.")
    logging_steps: float = option(1, "Rollouts between log lines.")

    # The algorithm
    advantage_estimator: str = option(DEFAULT_ESTIMATOR, f"One of {', '.join(ESTIMATORS)}. Only gae has a critic.")
    loss_type: str = option(
        DEFAULT_LOSS,
        "clipped is PPO's, gspo clips a response's mean ratio and response its whole ratio, and cispo caps a token's "
        "weight. dpo is DPO's on each prompt's best and worst response, with beta `kl_coef`.",
    )
    teacher: str | None = option(
        None, "A model with the policy's vocabulary, to distil on the policy's responses. In a recipe, also a stage."
    )
    teacher_coef: float = option(1.0, "Weight, in a token's advantage, of its log teacher − log policy.")

    # Sampling
    total_episodes: int | None = option(
        None, "Responses to sample in all. Default: `num_train_epochs` passes of prompts."
    )
    num_generations: int = option(1, "Responses sampled for each prompt. They share its forward passes.")
    dynamic_sampling: bool = option(False, "Replace each group whose scores are all equal, by sampling more prompts.")
    dynamic_sampling_reward: str | None = option(None, "The reward that must differ in a group, if not the score.")
    max_sampling_rounds: int = option(4, "Most rounds of that in a step, the first included. Each is at most a batch.")
    response_length: int = option(53, "Most tokens in a response.")
    temperature: float = option(0.7, "Divides the logits of policy and reference, in sampling and in training.")
    max_turns: int | None = option(None, "With tools or an environment, the most turns that the policy takes.")
    tool_timeout: float | None = option(TOOL_TIMEOUT, "Seconds after which a tool or an environment is given up on.")
    top_k: int = option(0, "Draw only among this many likeliest tokens; 0 is off. No filter changes what is scored.")
    top_p: float = option(1.0, "Draw only among the likeliest tokens that together reach this probability.")
    min_p: float = option(0.0, "Draw no token that is less likely than this share of the likeliest.")
    repetition_penalty: float = option(1.0, "Above 1, draw less often what the prompt or the response holds already.")
    stop_token: Literal["eos", "never", None] = option(
        None,
        "'eos' ends a response at the tokenizer's EOS and the model's own end tokens, and 'never' samples on past "
        "them. Default: 'eos', unless `stop_token_id` is set or the call is one that TRL 1.12 took.",
    )
    stop_token_id: int | None = option(None, "A token that ends a response.")
    stop_token_ids: list[int] | None = option(None, "Further tokens that end a response.")
    local_rollout_forward_batch_size: int = option(64, "Most episodes sampled or scored at once.")
    max_tokens_per_pass: int | None = option(
        None, "Most tokens in one forward pass. By default, the device and its free memory decide."
    )
    max_cache_tokens: int | None = option(
        None, "Most tokens in the sampler's KV cache. By default, what memory allows, and on a CPU at most 20,000."
    )
    num_sample_generations: int = option(10, "Tables of sample responses printed during a run.")
    max_rollouts_mb: float = option(
        200.0, "Most megabytes of saved training episodes, compressed. Past it they are thinned evenly; 0 saves none."
    )

    # Rewards and advantages
    reward_weights: list[float] | None = option(None, "One weight for each reward. Default: 1 each.")
    missing_eos_penalty: float | None = option(None, "Subtracted from the score of a response that did not end.")
    missing_eos_score: float | None = option(
        None, "For a response that did not end, stands in for the reward models' score or, without one, for all."
    )
    kl_coef: float = option(0.05, "Weight of the per-token KL penalty. At 0, no reference is made.")
    kl_in: Literal["reward", "loss", None] = option(None, "Where KL is charged. Default: the loss for GRPO.")
    kl_estimator: Literal["k1", "k3"] = option("k1", "With d = log ref − log policy: −d, or e^d − 1 − d.")
    use_bias_correction_kl: bool = option(True, "In the loss, weigh KL by the probability ratio, to be unbiased.")
    gamma: float = option(1.0, "Discount.")
    lam: float = option(0.95, "GAE's lambda.")
    lam_length_factor: float | None = option(None, "In place of `lam`, use 1 − 1 / (this × the response's length).")
    critic_lam: float | None = option(None, "The lambda of the critic's targets, if not the policy's.")
    whiten_rewards: bool = option(False, "Scale a rollout's rewards to variance 1, keeping their mean.")
    whiten_advantages: bool | None = option(
        None, "Shift and scale a rollout's advantages to mean 0 and variance 1. Default: with a critic."
    )
    whitening_variance: Literal["sample", "population"] = option("sample", "Divide by n − 1, or by n.")
    whitening_scope: Literal["process", "global"] = option("process", "Whiten each process's episodes, or all as one.")

    # Controls on length and KL
    length_penalty_limit: int | None = option(
        None, "Add (1 − length / this) times the recent standard deviation of the scores to each score."
    )
    reward_scaling: bool = option(False, "Shift and scale scores by their recent mean and standard deviation.")
    omit_longer_than: int | None = option(
        None, "Responses of more tokens than this give no update, except that of a penalty for not ending."
    )
    kl_target: float | None = option(None, "Adapt `kl_coef`, so that a response's KL comes near this many nats.")
    kl_horizon: int | None = option(
        None, f"Episodes in which `kl_coef` can change by about a fifth. Default: {DEFAULT_KL_HORIZON}."
    )
    length_reward_target: int | None = option(None, "A baseline: the only reward is 1 − |length / this − 1|.")

    # The guard
    guard: Literal["warn", "stop", None] = option(
        None, "On a sign of reward hacking, warn, or stop and go back to the last healthy checkpoint."
    )
    guard_limits: dict[str, float] | str | None = option(None, "Changes to the guard's limits, as a mapping or JSON.")
    guard_reward_model: str | None = option(
        None, "A second reward model, which the guard watches and PPO ignores. In a recipe, any entry of `rewards`."
    )

    # Updates
    num_ppo_epochs: int = option(4, "Passes over each rollout.")
    num_mini_batches: int = option(1, "Optimizer steps in each pass.")
    cliprange: float = option(_DefaultNumber(0.2), "Clip of the probability ratio. For gspo, 3e-4 by default.")
    cliprange_high: float | None = option(None, "The clip above 1, if not `cliprange`. 4e-4 beside gspo's default.")
    ratio_cap: float = option(5.0, "For cispo, the most that a token's probability ratio can weigh.")
    cliprange_value: float = option(0.2, "Clip of the value around the rollout's.")
    vf_coef: float = option(0.1, "Weight of the value loss.")
    loss_average: Literal["micro_batch", "minibatch", "sequence", "sum", "constant", None] = option(
        None, "How token losses are averaged. Default: in each micro-batch for gae, and else over the minibatch."
    )
    positive_loss_coef: float = option(
        0.0, "Weight of a further loss, the negative log-likelihood of correct responses."
    )
    positive_score: float = option(1.0, "The least score of a correct response.")
    router_aux_loss_coef: float | None = option(
        None, "Weight of the loss that balances a mixture of experts. Default: the one in the model's config."
    )
    disable_dropout: bool = option(True, "Turn off every dropout in the policy and the critic.")
    value_init: Literal["reward", "policy", None] = option(
        None, "Start the critic as the reward model, or as the policy under a zero head. Default: `value_model`."
    )
    critic_learning_rate: float | None = option(None, "The critic's learning rate, if not `learning_rate`.")
    critic_warmup_steps: int = option(0, "Rollouts at the start in which only the critic trains.")

    # Memory
    offload_frozen_models: bool = option(
        False, "Keep the reference and the reward model in host memory, and bring each to the device only to score."
    )
    ds3_gather_for_generation: bool = option(True, "Under ZeRO-3, sample from a whole copy. False is refused there.")

    # Adapters
    model_adapter_name: str | None = option(None, "The policy's adapter that trains.")
    ref_adapter_name: str | None = option(None, "The policy's adapter that serves as the reference.")

    # For scripts
    sft_model_path: str = option("EleutherAI/pythia-160m", "For scripts: where the policy is loaded from.")
    reward_model_path: str = option("EleutherAI/pythia-160m", "For scripts: where the reward model is loaded from.")
    dataset_num_proc: int | None = option(None, "For scripts: processes that prepare the data.")

    # Derived by the trainer
    world_size: int = option(None, "Derived: processes.")
    num_total_batches: int = option(None, "Derived: rollouts in the run.")
    micro_batch_size: int = option(None, "Derived: episodes in a micro-batch, over all processes.")
    local_batch_size: int = option(None, "Derived: one process's episodes in a rollout.")
    batch_size: int = option(None, "Derived: episodes in a rollout.")
    local_mini_batch_size: int = option(None, "Derived: one process's episodes in a minibatch.")
    mini_batch_size: int = option(None, "Derived: episodes in a minibatch.")

    PAPER: ClassVar[dict[str, Any]] = CommonConfig.PAPER | {
        "lr_scheduler_type": "linear",
        "total_episodes": 1_000_000,
        "global_batch_size": 512,
        "per_device_train_batch_size": 16,
        "local_rollout_forward_batch_size": 512,
        "stop_token": "eos",
        "missing_eos_score": -1.0,
        "value_init": "reward",
        "whitening_variance": "population",
        "whitening_scope": "global",
        "loss_average": "minibatch",
    }

    @classmethod
    def paper_values(cls, overrides: dict[str, Any]) -> dict[str, Any]:
        chosen = overrides.get("advantage_estimator", DEFAULT_ESTIMATOR), overrides.get("loss_type", DEFAULT_LOSS)
        if chosen == (DEFAULT_ESTIMATOR, DEFAULT_LOSS):
            return cls.PAPER
        return {name: value for name, value in cls.PAPER.items() if name not in ESTIMATOR_DEFAULTS}

    def __post_init__(self) -> None:
        self.require_positive("total_episodes", "num_generations", "response_length", "num_ppo_epochs")
        self.require_positive("max_cache_tokens", "max_sampling_rounds", "ratio_cap", "teacher_coef")
        self.require_positive("num_mini_batches", "local_rollout_forward_batch_size", "max_tokens_per_pass")
        self.require_between(0, 1, "gamma", "lam", "critic_lam")
        self.require_between(0, math.inf, "cliprange_high", "positive_loss_coef", "router_aux_loss_coef")
        self.require_positive("lam_length_factor", "max_turns", "tool_timeout")
        self.require_between(0, math.inf, "temperature", "kl_coef", "cliprange", "cliprange_value", "vf_coef")
        self.require_between(0, math.inf, "critic_learning_rate", "critic_warmup_steps", "num_sample_generations")
        self.require_between(0, math.inf, "max_rollouts_mb")
        self._check_exclusive("stop_token", "stop_token_id")
        if self.stop_token == "never" and self.stop_token_ids:
            raise UserError("`stop_token` is 'never', but `stop_token_ids` would end a response. Set only one of them.")
        self._check_exclusive("missing_eos_penalty", "missing_eos_score")
        self.check_algorithm()
        self._check_controls()
        self.refuse_unserved()
        if self.critic_warmup_steps and self.ddp_find_unused_parameters is False:
            raise UserError("`critic_warmup_steps` leaves the policy unused, so it needs `ddp_find_unused_parameters`.")
        turn_static_graph_off(self)
        if self.train_sampling_strategy not in ("random", "sequential"):
            raise UserError("PPO's `train_sampling_strategy` must be 'random' or 'sequential'.")
        super().__post_init__()
        self.world_size = self.process_count
        self.check_hardware()

    def refuse_unserved(self) -> None:
        for name, reason in REFUSED.items():
            if getattr(self, name, None):
                raise UserError(f"{self.title} does not support `{name}`: {reason}.")

    def check_hardware(self) -> None:
        self._check_vllm(self.temperature, self.filters)
        if self.accelerator_config.split_batches or self.accelerator_config.dispatch_batches:
            raise UserError(f"{self.title} does not support accelerate's `split_batches` or `dispatch_batches`.")
        if (engine := engine_of(self)) is not None:
            self._check_engine(engine)

    @property
    def title(self) -> str:
        """What messages call its trainer."""
        return "PPO"

    @property
    def needs_every_reward(self) -> bool:
        """Whether a reward that never applies stops the run, although others do apply."""
        return True

    @property
    def least_width(self) -> int:
        """Of a batch's tensors. PPO pays a score one slot after the response, where `response_length` leaves room."""
        return self.response_length

    @property
    def filters(self) -> Filters:
        return Filters(**{name: getattr(self, name) for name in FILTER_FIELDS})

    @property
    def algorithm(self) -> Algorithm:
        return algorithm_of(vars(self))

    @property
    def has_critic(self) -> bool:
        return "critic" in self.algorithm.needs

    @property
    def charges_kl_in_loss(self) -> bool:
        return self.kl_in == "loss" and self.kl_coef > 0

    @property
    def needs_reference(self) -> bool:
        if self.kl_coef > 0 or self.ref_adapter_name is not None or "reference" in self.algorithm.needs:
            return True
        limits = json.loads(self.guard_limits) if isinstance(self.guard_limits, str) else self.guard_limits
        is_guarded = self.guard == "stop" or "kl" in (limits or {})
        return is_guarded or str(self.metric_for_best_model).endswith("objective/kl")

    @property
    def updates_once(self) -> bool:
        """Then no ratio needs the rollout's log-probabilities, and the sampler's serve for KL."""
        return self.num_ppo_epochs == self.num_mini_batches == 1

    def check_algorithm(self) -> None:
        """Refuse the fields that it does not read, and fill in its defaults."""
        algorithm = self.algorithm
        title = algorithm.title[0].upper() + algorithm.title[1:]
        for name, spec in self.__dataclass_fields__.items():
            if type(getattr(self, name, None)) in _PLAIN_TYPES:
                setattr(self, name, spec.default)
        for name in algorithm.unread:
            if self.is_set(name):
                value = getattr(self, name)
                raise UserError(f"{title} does not read `{name}`, which is {value!r}. Leave it out.")
        if "groups" in algorithm.needs and self.num_generations < 2:
            raise UserError(f"{title} compares the responses to a prompt. Set `num_generations` to 2 or more.")
        if algorithm.group_loss is not None and not self.kl_coef:
            raise UserError(f"In {algorithm.title}, beta is `kl_coef`, so that must be above 0.")
        if self.lam_length_factor is not None and self.is_set("lam"):
            raise UserError("Both `lam` and `lam_length_factor` are set. Set only one of them.")
        self.require_needed("positive_loss_coef", "positive_score")
        if "teacher" in algorithm.needs and self.teacher is None:
            raise UserError(f"{title} needs a `teacher`: a larger model with the policy's vocabulary.")
        if self.dynamic_sampling and self.num_generations < 2:
            raise UserError("`dynamic_sampling` compares a prompt's responses. Set `num_generations` to 2 or more.")
        self.require_needed("teacher", "teacher_coef")
        self.require_needed("dynamic_sampling", "dynamic_sampling_reward", "max_sampling_rounds")

        defaults = dict(algorithm.defaults)
        if type(self.cliprange) is not _DefaultNumber:  # the user's holds on both sides
            defaults.pop("cliprange_high", None)
        for name, default in defaults.items():
            if getattr(self, name) is None or type(getattr(self, name)) in _PLAIN_TYPES:
                setattr(self, name, _DEFAULT_TYPES[type(default)](default))
        if self.is_set("use_bias_correction_kl") and not self.charges_kl_in_loss:
            raise UserError("`use_bias_correction_kl` has no effect unless KL is charged in the loss. Leave it out.")

    def to_dict(self) -> dict[str, Any]:
        """For JSON and the trackers, which know only the plain types."""
        values = super().to_dict()
        marked = {name: value for name, value in values.items() if type(value) in _PLAIN_TYPES}
        return values | {name: _PLAIN_TYPES[type(value)](value) for name, value in marked.items()}

    def _check_controls(self) -> None:
        self.require_positive("length_penalty_limit", "omit_longer_than", "length_reward_target")
        self.require_positive("kl_target", "kl_horizon")
        if self.omit_longer_than is not None and self.omit_longer_than >= self.response_length:
            raise UserError(
                f"`omit_longer_than` would omit nothing. Set it below {self.response_length}, the `response_length`."
            )
        if self.kl_target is not None and not self.kl_coef:
            raise UserError("`kl_target` adapts `kl_coef` by a factor, so that must start above 0.")
        if not all(map(math.isfinite, self.reward_weights or ())):
            raise UserError(f"`reward_weights` is {self.reward_weights}, but each must be a finite number.")
        self.require_needed("kl_target", "kl_horizon")
        self.require_needed("guard", "guard_limits", "guard_reward_model")

    def _check_engine(self, engine: DistributedBackend) -> None:
        own = self.deepspeed_plugin.deepspeed_config if self.deepspeed_plugin else {}
        loads_once = (self.fsdp_config or {}).get("cpu_ram_efficient_loading") or parse_flag_from_env(
            "FSDP_CPU_RAM_EFFICIENT_LOADING"
        )
        obstacles = {
            "it wraps models in a way that hides their parts. Set `fsdp_version` to 2": engine.name == "FSDP1",
            "`critic_warmup_steps` leaves the policy without gradients. Set it to 0, or use DDP": (
                self.critic_warmup_steps
            ),
            "processes sample at their own pace, which needs `ds3_gather_for_generation=True`": (
                engine.name == "ZeRO-3" and not self.ds3_gather_for_generation
            ),
            "DeepSpeed's own `scheduler` does not count steps as we do. Use `lr_scheduler_type`": "scheduler" in own,
            "DeepSpeed's own `optimizer` knows no `critic_learning_rate`. Remove one of them": (
                "optimizer" in own and self.critic_learning_rate is not None
            ),
            "`cpu_ram_efficient_loading` gives the frozen models to one process only. Turn it off": (
                engine.name == "FSDP2" and loads_once
            ),
        }
        for reason, applies in obstacles.items():
            if applies:
                raise UserError(f"{self.title} cannot run under {engine.name} like this: {reason}.")

    @property
    def effective_temperature(self) -> float:
        return self.temperature + 1e-7  # so that temperature 0 is greedy

    def derive_sizes(self, prompts: int) -> None:
        """Fill in the derived fields for a training set of this many prompts."""
        self.micro_batch_size = self.per_device_train_batch_size * self.world_size
        self.local_batch_size = self.per_device_train_batch_size * self.gradient_accumulation_steps
        self.batch_size = self.local_batch_size * self.world_size
        self.local_mini_batch_size = _divide(self.local_batch_size, self.num_mini_batches, "num_mini_batches")
        self.mini_batch_size = self.local_mini_batch_size * self.world_size
        _divide(self.batch_size, self.num_generations, "num_generations")
        if self.algorithm.group_loss is not None:  # which needs whole groups in each minibatch
            _divide(self.mini_batch_size, self.num_generations, "num_generations")
        if self.kl_target is not None and (self.kl_horizon or DEFAULT_KL_HORIZON) < self.batch_size:
            raise UserError(f"`kl_horizon` must be at least a rollout, which is {self.batch_size} episodes.")
        if self.total_episodes is None:
            self.total_episodes = int(self.num_train_epochs * prompts * self.num_generations)
        rollouts = max(math.ceil(self.total_episodes / self.batch_size), 1)
        self.num_total_batches = self.max_steps if self.max_steps > 0 else rollouts

    def _check_exclusive(self, first: str, second: str) -> None:
        if getattr(self, first) is not None and getattr(self, second) is not None:
            raise UserError(f"Both `{first}` and `{second}` are set. Set only one of them.")


def turn_static_graph_off(args: Any) -> None:
    if getattr(args, "ddp_static_graph", None):
        logger.warning("`ddp_static_graph` is now off, because the passes of a step differ from each other.")
        args.ddp_static_graph = False


def _divide(episodes: int, parts: int, name: str) -> int:
    if episodes % parts:
        raise UserError(f"A batch of {episodes} episodes is not a multiple of `{name}`, {parts}. Change either one.")
    return episodes // parts
