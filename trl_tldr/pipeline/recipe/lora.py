"""The recipe's `lora` and `quantization` keys. Loads no torch."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from trl_tldr.errors import UserError, require_above_zero
from trl_tldr.pipeline.recipe.fields import checked, field_types

QUANTIZATION = Literal["8bit", "4bit", None]


@dataclass(frozen=True)
class LoraSettings:
    """Fields of peft's `LoraConfig`.

    Args:
        r: The rank.
        lora_alpha: By default twice the rank.
        lora_dropout: Any value but 0 needs `disable_dropout: false`, and prompts are then not shared.
        target_modules: `all-linear`, or a list of layer names.
        use_rslora: Divide `lora_alpha` by the square root of the rank, and not by the rank.
    """

    r: int = 16
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    target_modules: Literal["all-linear"] | list[str] = "all-linear"
    use_rslora: bool = False

    def __post_init__(self) -> None:
        for name in ("r", "lora_alpha"):
            require_above_zero(f"lora.{name}", getattr(self, name))
        if not 0 <= self.lora_dropout < 1:
            raise UserError(f"`lora.lora_dropout` is {self.lora_dropout}, but must be from 0 to below 1.")
        if not self.target_modules:
            raise UserError("`lora.target_modules` is empty. Name some layers, or all-linear.")

    def peft_config(self) -> Any:
        from peft import LoraConfig

        return LoraConfig(**vars(self) | {"lora_alpha": self.lora_alpha or 2 * self.r})


def merged_lora(earlier: dict[str, Any] | None, later: Any) -> dict[str, Any] | None:
    """`lora` is a mapping of changes, true for none, or false or null for no LoRA."""
    later = checked({"lora": later}, {"lora": bool | dict[str, Any] | None})["lora"]
    if later is None or later is False:
        return None
    return (earlier or {}) | checked({} if later is True else later, field_types(LoraSettings), "lora")


def plain_quantization(value: Any) -> Any:
    """From spellings such as "8-Bit", 4 or "none"."""
    if str(value).lower() in ("none", "null", "false", "no", "off"):
        return None
    number = re.fullmatch(r"(?i)([48])(?:[- _]?bits?)?", str(value))
    return f"{number[1]}bit" if number else value
