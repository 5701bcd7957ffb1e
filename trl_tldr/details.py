"""The 25 details of "The N+ Implementation Details of RLHF with PPO", each with its flags or its figure."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Detail:
    """A setting has `flags`: recipe keys with the paper's values, where `trainer.` stands for every training stage.

    An observation has the `figure` that shows it.
    """

    stage: str
    text: str
    flags: dict[str, Any] = field(default_factory=dict)
    figure: str = ""

    def how(self, mark: str = "") -> str:
        shown = (
            f"{key}: {str(value).lower() if isinstance(value, bool) else value}" for key, value in self.flags.items()
        )
        return "; ".join([*(f"{mark}{flag}{mark}" for flag in shown), *filter(None, [self.figure])])


DETAILS = (
    Detail(
        "Data",
        "There are two datasets: posts with reference summaries, and human comparisons.",
        {
            "data.completions": "vwxyzjn/summarize_from_feedback_tldr_3_filtered_oai_preprocessing_1706381144",
            "data.comparisons": "vwxyzjn/summarize_from_feedback_oai_preprocessing_1706381144",
        },
    ),
    Detail(
        "Data",
        "The template is fixed, with no space after 'TL;DR:'. A long post loses whole paragraphs from its end.",
        {"data.max_query_length": 512, "data.truncation": "paragraph"},
    ),
    Detail(
        "Data",
        "A completion is a space, the summary and EOS. Padding is a token of its own, so that EOS is learned.",
        {"data.leading_space": True, "data.append_eos": True, "trainer.dedicated_pad_token": True},
    ),
    Detail(
        "Data",
        "Compared summaries run longer than references, and chosen ones longer than rejected ones.",
        figure="the length histograms in report.html",
    ),
    Detail(
        "Data",
        "Rows are tokenised beforehand, to limits that cut nothing. Training pads right and sampling left.",
        {"sft.max_length": 562, "reward.max_length": 638, "dpo.max_length": 638},
    ),
    Detail(
        "Data",
        "The validation comparisons hold many policies that training never saw.",
        figure="policy pairs per split in the data report",
    ),
    Detail(
        "All",
        "Dropout is off, so PPO's first ratio is 1 and its KL is not noise.",
        {"trainer.disable_dropout": True},
    ),
    Detail(
        "All",
        "Training uses transformers and accelerate, in bf16. The paper's ZeRO-2 on 8 GPUs is the launcher's matter.",
        {"trainer.bf16": "auto"},
    ),
    Detail(
        "SFT",
        "One epoch with the loss on every token, each sequence weighing the same, and plain AdamW.",
        {
            "sft.global_batch_size": 128,
            "sft.completion_only_loss": False,
            "sft.loss_average": "sequence",
            "trainer.adam_epsilon": 1e-5,
            "trainer.weight_decay": 0.01,
            "trainer.decay_all_parameters": True,
        },
    ),
    Detail(
        "Reward",
        "The reward model starts from SFT, and every stage has the same learning rate.",
        {"reward.global_batch_size": 64, "trainer.learning_rate": 3e-6},
    ),
    Detail(
        "Reward",
        "The head starts as a normal draw with standard deviation 1/√(width + 1), and no bias.",
        {"reward.head_init": "scaled_normal"},
    ),
    Detail("Reward", "The score is the head's output at EOS.", {"reward.score_at_eos": True}),
    Detail(
        "Reward",
        "Outputs at other tokens are untrained, and mostly negative.",
        figure="the coloured samples in report.html",
    ),
    Detail(
        "Reward",
        "Left and right padding give slightly different scores.",
        figure="the padding gap in trl_tldr audit reward",
    ),
    Detail("Reward", "Scores are shifted so that reference summaries average 0.", {"reward.center_rewards": True}),
    Detail(
        "Reward",
        "Accuracy varies with the annotation batch and the labeller's confidence.",
        figure="accuracy by batch, split and confidence in trl_tldr audit reward",
    ),
    Detail(
        "Reward",
        "Larger reward models agree more with an LLM judge.",
        figure="agreement with the judge, in the report of several sizes",
    ),
    Detail(
        "Reward",
        "Accuracy rises with the score gap, but stays under the logistic curve.",
        figure="the calibration plot in report.html",
    ),
    Detail(
        "Reward",
        "DPO's implicit reward is less accurate than the reward model.",
        figure="both accuracies in the eval table",
    ),
    Detail(
        "PPO",
        "Rollouts of 512 episodes, 4 epochs of one minibatch, a fixed KL weight and a linear decay.",
        {
            "ppo.global_batch_size": 512,
            "ppo.num_ppo_epochs": 4,
            "ppo.num_mini_batches": 1,
            "ppo.kl_coef": 0.05,
            "ppo.gamma": 1.0,
            "ppo.lam": 0.95,
            "ppo.cliprange": 0.2,
            "ppo.cliprange_value": 0.2,
            "ppo.vf_coef": 0.1,
            "ppo.temperature": 0.7,
            "ppo.lr_scheduler_type": "linear",
        },
    ),
    Detail("PPO", "The prompts are SFT's, reshuffled on each of 8.56 passes.", {"ppo.total_episodes": 1_000_000}),
    Detail("PPO", "The critic starts as a copy of the reward model, head included.", {"ppo.value_init": "reward"}),
    Detail(
        "PPO",
        "A response has a fixed budget and ends at its first EOS. Without one it scores −1.",
        {"ppo.response_length": 53, "ppo.stop_token": "eos", "ppo.missing_eos_score": -1.0},
    ),
    Detail(
        "PPO",
        "Whitening rewards is optional. It gave shorter summaries and a lower win rate.",
        {"ppo.whiten_rewards": False},
    ),
    Detail(
        "PPO",
        "Advantages are whitened, with their mean removed.",
        {"ppo.whiten_advantages": True, "ppo.whitening_variance": "population"},
    ),
)


def markdown_table() -> str:
    rows = (f"| {number} | {d.stage} | {d.text} | {d.how('`')} |" for number, d in enumerate(DETAILS, start=1))
    return "\n".join(["| # | Stage | Detail | Flags, or the figure that shows it |", "|---|---|---|---|", *rows])
