"""One frozen backbone, under as many LoRA adapters as a stage has roles."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict

from trl_tldr.errors import UserError
from trl_tldr.models.allocator import return_freed_memory
from trl_tldr.models.devices import to_device
from trl_tldr.models.inspection import backbone_of, has_experts
from trl_tldr.models.weights.loading import adapter_config, attach_adapter, explained, load_policy, load_reward_model
from trl_tldr.models.weights.methods import leaves_base_as_it_is
from trl_tldr.models.weights.quantization import Quantization
from trl_tldr.models.weights.roles import copy_sharing
from trl_tldr.models.weights.saved_base import has_unchanged_base, note_unchanged_base
from trl_tldr.models.weights.score_heads import scorer_over

logger = logging.getLogger(__name__)


class Backbone:
    """A language model that is loaded once and never trains. Every model it returns is a trainable adapter over it.

    ```python
    backbone = Backbone("EleutherAI/pythia-6.9b-deduped", quantization="8bit", dtype=torch.bfloat16)
    policy, reward_model = backbone.policy("run/sft"), backbone.reward_model("run/reward")
    PPOTrainer(args, tokenizer, policy, None, reward_model, prompts).train()
    ```

    Args:
        source: A folder or Hub id: the model, or an adapter of it.
        quantization: "8bit" or "4bit", for the linear layers.
        dtype: Of the frozen weights that are not quantised. Adapters and reward heads are fp32.
        lora: The shape of a new adapter. The default is rank 16 on every linear layer.
    """

    def __init__(
        self,
        source: str,
        revision: str | None = None,
        *,
        quantization: Quantization | None = None,
        dtype: torch.dtype = torch.float32,
        lora: LoraConfig | None = None,
    ) -> None:
        self.source, self.revision = base_of(str(source), revision)
        self.lora = lora or LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        _require_base_unchanged(self.lora)
        self._options: dict[str, Any] = {"quantization": quantization, "dtype": dtype}
        if PartialState().device.type == "cpu":
            return_freed_memory()
        self._model = _frozen(load_policy(self.source, self.revision, **self._options))

    def policy(self, source: str | None = None, revision: str | None = None) -> Any:
        """The adapter saved at `source`, or a new one that leaves the outputs as they are."""
        source = source and str(source)
        if source is not None and not self._carries(source, revision):
            return Backbone(source, revision, lora=self.lora, **self._options).policy(source, revision)
        return self._adapted(self._tree(), "CAUSAL_LM", source, revision)

    def reward_model(self, source: str | None = None, revision: str | None = None, *, new_head: bool = False) -> Any:
        """The reward model at `source`. With `new_head`, a copy of the policy there under an untrained head."""
        source = source and str(source)
        adapter = source and adapter_config(source, revision)
        if source is None or self._carries(source, revision):
            if source is not None and not new_head and not (adapter and adapter.task_type == "SEQ_CLS"):
                raise UserError(f"'{source}' is not a trained reward model. Pass `new_head=True` to start one from it.")
            scorer = scorer_over(self._tree())
        else:
            brings_head = new_head or bool(adapter and adapter.task_type == "SEQ_CLS")
            scorer = _frozen(load_reward_model(*base_of(source, revision), new_head=brings_head, **self._options))
        scorer.score.float()
        if adapter and new_head and adapter.task_type != "SEQ_CLS":
            _require_base_unchanged(adapter)
            with explained(str(source)):
                saved = load_peft_weights(str(source), device="cpu", revision=revision)
            return note_unchanged_base(_under_policy_adapter(scorer, adapter, saved))
        return self._adapted(scorer, "SEQ_CLS", source, revision)

    def _tree(self) -> Any:
        return copy_sharing(self._model, list(self._model.parameters()))

    def _adapted(self, model: Any, task: str, source: str | None, revision: str | None) -> Any:
        if source is not None and (adapter := adapter_config(source, revision)) is not None:
            _require_base_unchanged(adapter)
            return note_unchanged_base(attach_adapter(model, source, revision, trainable=True))
        return note_unchanged_base(_with_new_adapter(model, self.lora, task))

    def _carries(self, source: str, revision: str | None) -> bool:
        """Whether `source` is this backbone, or an adapter of it."""
        base = base_of(source, revision)
        if base == (self.source, self.revision):
            return True
        if base[0] != source and Path(base[0]).is_absolute() and not Path(base[0]).exists():
            logger.warning("The base of '%s' has left %s. It is taken to be '%s'.", source, base[0], self.source)
            return True
        logger.warning("'%s' does not share the base '%s', so it is loaded separately.", source, self.source)
        return False


def critic_under_adapter(policy: Any) -> Any:
    """A copy of the policy's adapter, over the same frozen backbone and under a head that starts at zero."""
    if policy.active_peft_config.peft_type.value == "OSF":
        raise UserError("An OSF adapter cannot be copied for a critic. Give a `value_model`, or use RLOO or GRPO.")
    frozen = [weight for weight in policy.parameters() if not weight.requires_grad]
    scorer = scorer_over(copy_sharing(policy, frozen).unload())
    torch.nn.init.zeros_(scorer.score.weight)
    saved = get_peft_model_state_dict(policy, adapter_name=policy.active_adapter, save_embedding_layers=False)
    critic = _under_policy_adapter(scorer, policy.active_peft_config, saved)
    return note_unchanged_base(critic) if has_unchanged_base(policy) else critic


def base_of(source: str, revision: str | None) -> tuple[str, str | None]:
    """A folder is named in full, so that an adapter finds its base from any working directory."""
    if (adapter := adapter_config(source, revision)) is not None:
        source, revision = adapter.base_model_name_or_path, adapter.revision
    return (str(Path(source).resolve()), None) if Path(source).is_dir() else (source, revision)


def _require_base_unchanged(adapter: Any) -> None:
    if not leaves_base_as_it_is(adapter):
        raise UserError(
            "A `Backbone`'s weights are shared, and an adapter with this `init_lora_weights`, `bias` or `kasa_config` "
            "would change them for every role. Give it to a trainer as `peft_config`, or start from its export."
        )


def _frozen(model: Any) -> Any:
    return to_device(model.requires_grad_(False), PartialState().device)


def _with_new_adapter(model: Any, lora: Any, task: str) -> Any:
    lora = copy.deepcopy(lora)
    lora.task_type, lora.inference_mode, lora.base_model_name_or_path = task, False, None
    lora.revision = getattr(model, "loaded_revision", None)
    if lora.target_modules == "all-linear" and has_experts(model):
        lora.target_modules = _dense_layers(model)
    try:
        return get_peft_model(model, lora)
    except ValueError as error:
        raise UserError(f"LoRA does not fit {type(model).__name__}: {error}") from error


def _dense_layers(model: Any) -> set[str]:
    """Left to itself, peft would also adapt the router and every expert, and fails on several families."""
    layers = (name for name, layer in backbone_of(model).named_modules() if hasattr(layer, "in_features"))
    return {".".join(name.split(".")[-2:]) for name in layers if not name.endswith(("router", "gate"))}


def _under_policy_adapter(scorer: Any, adapter: Any, saved: dict[str, torch.Tensor]) -> Any:
    scorer = _with_new_adapter(scorer, adapter, "SEQ_CLS")
    weights = get_peft_model_state_dict(scorer, save_embedding_layers=False)
    set_peft_model_state_dict(scorer, {name: saved.get(name, weight) for name, weight in weights.items()})
    return scorer
