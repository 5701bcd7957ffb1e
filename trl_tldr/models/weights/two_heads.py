"""ODIN's reward head (Chen et al. 2024): a second output takes up length in training, and is then thrown away."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from trl_tldr.models.inspection import unwrap_model


class TwoHeads(nn.Linear):
    """Gives the quality reward, as the plain head did. Both heads' weights count at unit length."""

    length_weight: nn.Parameter

    def forward(self, states: Tensor) -> Tensor:
        weights = normalize(torch.cat([self.weight, self.length_weight]), dim=1)
        outputs = linear(states, weights)
        self._others = (outputs[..., 1].float(), weights.float().prod(0).sum().abs())
        return outputs[..., :1]

    def take_others(self) -> tuple[Tensor, Tensor]:
        """The last call's length rewards, and |w_quality · w_length|."""
        return vars(self).pop("_others")


def two_heads_of(scorer: nn.Module) -> TwoHeads | None:
    return next((part for part in unwrap_model(scorer).modules() if isinstance(part, TwoHeads)), None)


@torch.no_grad()
def add_length_head(scorer: nn.Module, seed: int) -> None:
    head = [part for part in unwrap_model(scorer).score.modules() if isinstance(part, nn.Linear)][
        -1
    ]  # peft's copy comes last
    drawn = torch.randn(head.weight.shape, generator=torch.Generator().manual_seed(seed + 1))
    head.weight.copy_(normalize(head.weight, dim=1))
    head.__class__, head.length_weight = TwoHeads, nn.Parameter(normalize(drawn, dim=1).to(head.weight))


@torch.no_grad()
def drop_length_head(head: TwoHeads) -> None:
    """Leave a plain head that gives the same quality rewards."""
    head.weight.copy_(normalize(head.weight, dim=1))
    del head.length_weight
    vars(head).pop("_others", None)
    head.__class__ = nn.Linear  # type: ignore[assignment]


def without_length_head(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same for a model's gathered weights."""
    heads = [name.removesuffix("length_weight") for name in weights if name.endswith(".length_weight")]
    kept = {name: weight for name, weight in weights.items() if not name.endswith(".length_weight")}
    return kept | {f"{head}weight": normalize(kept[f"{head}weight"], dim=1) for head in heads}
