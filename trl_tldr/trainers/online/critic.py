"""The critic, where the estimator has one: its values, its loss, its learning rate and its files."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trl_tldr.errors import UserError
from trl_tldr.models.weights.loading import load_weights, save_weights
from trl_tldr.objectives.ppo import value_loss
from trl_tldr.rewards.checks import require_known_tokens
from trl_tldr.trainers.online.base import OnlineBase, weights_under
from trl_tldr.trainers.online.credit import critic_targets, rewards_of
from trl_tldr.trainers.online.minibatches import Pass
from trl_tldr.trainers.online.reporting import UpdateMetrics
from trl_tldr.trainers.online.roles import response_values
from trl_tldr.trainers.online.rollout import Rollout, pooled

CRITIC_FOLDER = "critic"


class CriticTrainer(OnlineBase):
    def _with_measured_values(self, rollout: Rollout) -> Rollout:
        """With one minibatch and no dropout, the critic's first training passes give the same values for nothing."""
        args = self.args
        if self.value_model is None:
            return rollout
        require_known_tokens(self.value_model, "The critic", rollout.sequences)
        if args.num_mini_batches == 1 and args.disable_dropout:
            return rollout
        episodes = torch.arange(len(rollout.mask)).chunk(args.world_size)[args.process_index]
        with self.whole(self.value_model) as critic:
            own = rollout.sequences.select(episodes.tolist())
            values = self._measure(partial(response_values, width=args.response_length), critic, own)
        return replace(rollout, values=pooled(episodes, values, rollout.value_mask))

    def _train_critic(self, model: nn.Module, passes: list[Pass], rollout: Rollout, metrics: UpdateMetrics) -> Rollout:
        """Add the value loss's gradient. A rollout that has no values yet gets those of these passes."""
        args, seen = self.args, []
        rewards, lengths = rewards_of(rollout, self._controls.kl_coef, args), rollout.mask.sum(1)
        for part in self._in_step(model, passes, partial(self._values, model, passes[-1]), not self._trains_policy):
            values, weights = self._values(model, part), part.weights["value"]
            seen.append(torch.where(weights > 0, values.detach(), 0.0))
            old = seen[-1] if rollout.values is None else part.rows_of(rollout.values)
            if rollout.returns is None:
                targets = critic_targets(part.rows_of(rewards), old, part.rows_of(lengths), args)
            else:
                targets = part.rows_of(rollout.returns)
            terms = value_loss(values, old, targets, args.cliprange_value)
            loss = (weights * terms.loss).sum()
            self._backward(args.vf_coef * loss)
            metrics.add({"loss/value_avg": loss, "val/clipfrac_avg": (weights * terms.clipped).sum()})
        if rollout.values is not None:
            return rollout
        episodes = torch.cat([part.episodes for part in passes])
        return replace(rollout, values=pooled(episodes, torch.cat(seen), rollout.value_mask))

    def _values(self, model: nn.Module, part: Pass) -> Tensor:
        return model("critic", part.sequences, self.args.response_length)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self.args.critic_learning_rate is not None:
            critic = set(self.value_model.parameters())
            for group in list(optimizer.param_groups):
                moved = [parameter for parameter in group["params"] if parameter in critic]
                group["params"] = [parameter for parameter in group["params"] if parameter not in critic]
                optimizer.add_param_group(group | {"params": moved, "lr": self.args.critic_learning_rate})
        return optimizer

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        super()._save(output_dir, state_dict)
        if self.args.should_save and self.value_model is not None:
            folder = Path(output_dir or self.args.output_dir) / CRITIC_FOLDER
            save_weights(self.value_model, folder, weights_under("value_model.", state_dict))

    def _restore_weights(self, checkpoint: Path) -> bool:
        if (is_saved := (checkpoint / CRITIC_FOLDER).is_dir()) != (self.value_model is not None):
            raise UserError(
                f"'{checkpoint}' holds {'a' if is_saved else 'no'} critic, unlike this run, which so cannot resume "
                "from it. Load it as the policy."
            )
        load_weights(self.policy_model, checkpoint)
        if is_saved:
            load_weights(self.value_model, checkpoint / CRITIC_FOLDER)
        return True
