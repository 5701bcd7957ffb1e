"""The controls on preference data, on the reward model and on DPO."""

import math
import random
from collections import Counter
from functools import cache
from pathlib import Path
from statistics import fmean

import pytest
import tiny
import torch
from datasets import Dataset
from tiny import assert_close
from torch.nn.functional import logsigmoid, normalize

from trl_tldr import load_policy, load_reward_model
from trl_tldr.audits import cartography
from trl_tldr.audits.cartography import pair_id, positions, read_margins
from trl_tldr.audits.length import correlation
from trl_tldr.data.pairs import write_rows
from trl_tldr.errors import UserError
from trl_tldr.models.generation.sampler import draw_noise
from trl_tldr.models.scoring import score_all
from trl_tldr.models.sequences import Sequences
from trl_tldr.trainers.batches import UnpaddedBatch
from trl_tldr.trainers.odin import answer_lengths
from trl_tldr.trainers.pair_controls import balanced_rows, random_pairs, unconfident_rows
from trl_tldr.trainers.pairs import rows_by_prompt

TOPICS, GOOD, BAD, FILLER = (2, 3, 4), 8, 9, 10
STEP = {"per_device_train_batch_size": 8, "max_steps": 1, "learning_rate": 1e-2}
PLANTED = {"per_device_train_batch_size": 32, "learning_rate": 1e-2, "num_train_epochs": 3}


def answer(generator, topic):
    """Filler, a word that repeats the prompt's topic, and a word that makes it good or bad."""
    return [FILLER] * generator.randint(1, 12) + [topic + 3, generator.choice((GOOD, BAD)), tiny.EOS]


@cache
def biased_pairs(count=640):
    """Judged by a rater who likes a good answer, and likes a long one more."""
    generator, rows = random.Random(0), []
    for _ in range(count):
        topic = generator.choice(TOPICS)
        both = [answer(generator, topic) for _ in "ab"]
        both.sort(key=lambda ids: -(len(ids) / 2 + 1.5 * (GOOD in ids) + generator.gauss(0, 1)))
        rows.append({"prompt_ids": [topic], "chosen_ids": both[0], "rejected_ids": both[1]})
    return Dataset.from_list(rows)


def length_correlation(model):
    """Among the answers to one prompt; and the margin of a good answer over a bad one."""
    generator, found = random.Random(1), []
    for topic in TOPICS:
        answers = [answer(generator, generator.choice((topic, topic, *TOPICS))) for _ in range(60)]
        scores = score_all(model, Sequences.of([[topic]] * 60, answers), 4096)
        found.append(
            [correlation(figure, scores) for figure in (list(map(len, answers)), [1.0 * (GOOD in a) for a in answers])]
        )
    return [fmean(column) for column in zip(*found, strict=True)]


def trained_on_biased_pairs(settings):
    return tiny.trained("reward", tiny.scorer(initializer_range=0.1), biased_pairs(), settings=PLANTED | settings)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("plain"))
    trainer = trained_on_biased_pairs({"record_margins": True})
    trainer.save_model(folder)
    return folder, length_correlation(trainer.model)[0]


@pytest.mark.parametrize("control", ["balancing", "truncation", "random pairs", "odin"])
@pytest.mark.slow
def test_on_length_biased_preferences_each_control_lowers_the_correlation_with_length(control, plain):
    settings = {
        "balancing": {"balance_lengths": True, "balance_bin_width": 2},
        "truncation": {"max_confidence": 1.0, "confidence_from": plain[0]},
        "random pairs": {"random_pair_share": 1.0},
        "odin": {"odin": True, "num_train_epochs": 6},  # the heads take time to part
    }[control]

    with_length, with_quality = length_correlation(trained_on_biased_pairs(settings).model)

    assert plain[1] > 0.8 and abs(with_length) < plain[1] - 0.1
    assert with_quality > 0.2


def test_the_pairs_learned_confidently_are_those_where_the_longer_won(plain):
    found = cartography(read_margins(plain[0]), bin_width=2)

    assert (found["pairs"], found["epochs"]) == (len({repr(row) for row in biased_pairs()}), 3)
    assert found["bins"][0]["longer_wins"] < 0.3 and found["bins"][-1]["longer_wins"] == 1


def test_confidence_is_the_mean_margin_after_the_first_epoch():
    rows = [
        {"id": "a", "length_difference": 3, "margins": [[9.0], [1.0], [2.0, 4.0]]},
        {"id": "b", "length_difference": 0, "margins": [[9.0], [2.2], []]},
        {"id": "c", "length_difference": 1, "margins": [[9.0]]},
    ]

    found = cartography(rows)

    assert positions(rows) == {"a": (2.0, pytest.approx(2**0.5), 3), "b": (2.2, None, 0)} and found["left_out"] == 1
    assert found["bins"] == [
        {"from": 2, "to": 2.5, "pairs": 2, "variability": pytest.approx(2**0.5), "longer_wins": 0.5}
    ]


@pytest.mark.long
@pytest.mark.parametrize("more", [{}, {"group_by_prompt": True}, {"data_collator": True}])
def test_recorded_margins_are_the_models_own_and_survive_a_resume(more):
    settings = {"record_margins": True, "learning_rate": 0.0, "num_train_epochs": 2, "per_device_train_batch_size": 3}
    settings |= {"save_strategy": "steps", "save_steps": 4, "group_by_prompt": "group_by_prompt" in more}
    collate = tiny.trainer("reward").data_collator
    options = {"data_collator": lambda rows: collate(rows)} if "data_collator" in more else {}
    unbroken, resumed = (
        tiny.trained("reward", settings=settings, **options),
        tiny.trainer("reward", settings=settings, **options),
    )

    resumed.train("out/checkpoint-4")

    assert resumed.margins.rows == unbroken.margins.rows
    for row in unbroken.train_dataset:
        chosen, rejected = (
            tiny.scorer()(torch.tensor([row[f"{side}_ids"]])).logits.item() for side in ("chosen", "rejected")
        )
        recorded = unbroken.margins.rows[pair_id(row["chosen_ids"], row["rejected_ids"])]["margins"]
        assert recorded == [[pytest.approx(chosen - rejected, abs=1e-4)]] * 2


def test_balancing_pairs_each_bin_with_its_mirror():
    differences = [1, 10, 7, 0, -9, 11, 20, -10, 25]  # three to two, two to one, one to none

    kept = [differences[row] for row in balanced_rows(differences, 10, seed=0)]

    assert Counter(math.ceil(difference / 10) for difference in kept) == {1: 2, 0: 2, 2: 1, -1: 1}


@pytest.mark.parametrize("seed", range(3))
def test_after_balancing_the_longer_wins_half_and_no_row_repeats(seed):
    generator = random.Random(seed)
    differences = [round(generator.gauss(8, 15)) for _ in range(500)]

    rows = balanced_rows(differences, 10, seed)

    assert len(set(rows)) == len(rows) == 2 * sum(differences[row] > 0 for row in rows) > 200


def test_truncation_keeps_what_lies_strictly_between_the_cuts():
    assert unconfident_rows([-1.0, -0.5, 0.9, 1.0, None], -1.0, 1.0) == [1, 2, 4]
    assert unconfident_rows([-1.5, -0.5, 0.9, 1.5], None, 1.0) == [1, 2]


@pytest.mark.parametrize("count", [3, 20])
def test_a_random_pair_loses_with_the_chosen_answer_of_another_prompt(count):
    given = Dataset.from_list([{"prompt": f"p{n % 3}", "chosen": f"p{n % 3} {n}", "rejected": "no"} for n in range(8)])

    added = random_pairs(given, rows_by_prompt(given), count, seed=0)

    assert len(added) == count and set(added["rejected"]) <= set(given["chosen"])
    assert all(
        row["chosen"].startswith(row["prompt"]) and not row["rejected"].startswith(row["prompt"]) for row in added
    )


@pytest.mark.parametrize("stage", ["reward", "dpo"])
def test_the_data_controls_combine_count_their_pairs_and_leave_validation_alone(stage, caplog):
    pairs = tiny.pairs(posts=10)
    rows = list(tiny.trainer("reward", dataset=pairs).train_dataset)[:16]
    margins = [
        {"id": pair_id(r["chosen_ids"], r["rejected_ids"]), "length_difference": 0, "margins": [[n]]}
        for n, r in enumerate(rows)
    ]
    write_rows(Path("margins.jsonl"), margins)
    settings = {"confidence_from": ".", "min_confidence": 0, "max_confidence": 13, "balance_lengths": True}

    trainer = tiny.trained(
        stage, dataset=pairs, eval_dataset=pairs, settings=STEP | settings | {"random_pair_share": 0.5}
    )

    counts = trainer.pair_counts
    left = 16 - counts["dropped_by_balancing"]
    assert (counts["given"], counts["without_confidence"], counts["dropped_by_truncation"]) == (20, 4, 4)
    assert counts["used"] == len(trainer.train_dataset) == left * 1.5 and len(trainer.eval_dataset) == 20
    assert "4 dropped by truncation" in caplog.text


def odin_by_hand(model, dataset, weights):
    """The published loss on one large batch, through transformers' own forward pass."""
    heads = normalize(torch.cat([model.score.weight, model.score.length_weight]), dim=1)
    rows = [row[side] for side in ("chosen_ids", "rejected_ids") for row in dataset]
    states = torch.stack(
        [model.gpt_neox(torch.tensor([row], device=tiny.DEVICE)).last_hidden_state[0, -1] for row in rows]
    )
    quality, length_reward = heads @ states.T
    chosen, rejected = (quality + length_reward).chunk(2)
    lengths = torch.tensor([len(row) - 2.0 for row in rows], device=tiny.DEVICE)
    rho = torch.corrcoef(torch.stack([quality, length_reward, lengths]))[2]
    return (
        -logsigmoid(chosen - rejected).mean()
        + weights[0] * (rho[0].abs() - rho[1])
        + weights[1] * (heads[0] @ heads[1]).abs()
    )


@pytest.mark.parametrize(
    "split", [{}, {"per_device_train_batch_size": 1, "global_batch_size": 8, "max_tokens_per_pass": 20}]
)
def test_odin_has_the_loss_and_gradient_of_one_whole_batch_however_it_is_split(split):
    generator, gradients = random.Random(0), tiny.Gradients()
    rows = [
        {
            "chosen_ids": [n, 2, 3, *tiny.tokens(generator, 1, 6)],
            "rejected_ids": [n, 2, 4, *tiny.tokens(generator, 1, 6)],
        }
        for n in range(2, 10)
    ]
    settings = (
        STEP | split | {"odin": True, "odin_length_weight": 0.7, "odin_orthogonality_weight": 2, "max_grad_norm": 0}
    )
    by_hand = tiny.trainer("reward", dataset=Dataset.from_list(rows), settings=settings).model
    (loss := odin_by_hand(by_hand, rows, (0.7, 2))).backward()

    trainer = tiny.trained("reward", dataset=Dataset.from_list(rows), settings=settings, callbacks=[gradients])

    assert tiny.logged(trainer, "loss")[0] == pytest.approx(loss.item(), abs=1e-4)
    assert_close(
        gradients.steps[0], {name: weight.grad for name, weight in by_hand.named_parameters()}, atol=2e-5, rtol=1e-3
    )


@pytest.mark.long
@pytest.mark.parametrize("lora", [False, True])
def test_odin_resumes_with_both_heads_and_is_saved_with_the_quality_head_alone(lora):
    def trainer():
        model = tiny.adapted(load_reward_model("base")) if lora else tiny.scorer()
        settings = STEP | {
            "odin": True,
            "max_steps": 3,
            "save_strategy": "steps",
            "save_steps": 1,
            "center_rewards": True,
        }
        return tiny.trainer("reward", model, settings=settings)

    tiny.scorer().save_pretrained("base")
    (unbroken := trainer()).train()
    (resumed := trainer()).train("out/checkpoint-1")
    resumed.save_model("final")

    sequences = Sequences.of([[2, 3]] * 2, [[4, 0], [5, 6, 0]])
    assert tiny.distance(tiny.weights(resumed.model), tiny.weights(unbroken.model)) == 0
    assert score_all(load_reward_model("final"), sequences, 64) == pytest.approx(
        score_all(unbroken.model, sequences, 64), abs=1e-5
    )
    assert b"length_weight" not in next(Path("final").glob("*.safetensors")).read_bytes()


def test_odin_counts_an_answers_whole_length_though_both_open_alike():
    rows = [{"prompt": "w2 w3", "chosen": " w4 w4 w5", "rejected": " w4 w4"}] * 8
    trainer = tiny.trainer("reward", dataset=Dataset.from_list(rows), settings=STEP | {"odin": True})

    batch = UnpaddedBatch.of(next(iter(trainer.get_train_dataloader())), sides=2)

    assert answer_lengths(batch).tolist() == [4] * 8 + [3] * 8


def test_odin_says_when_a_short_last_step_goes_without_correlations(caplog):
    trainer = tiny.trained("reward", dataset=tiny.pairs(5), settings=STEP | {"odin": True, "max_steps": 2})

    assert len(tiny.logged(trainer, "odin/quality_correlation")) == 1 and "last step has 2 pairs" in caplog.text


def test_length_regularised_dpo_starts_at_the_hand_worked_loss_in_training_and_evaluation():
    row = Dataset.from_list([{"prompt_ids": [2], "chosen_ids": [3, 3, 3, 0], "rejected_ids": [4, 0]}])
    options = {"ref_model": tiny.policy(), "eval_dataset": row, "compute_metrics": lambda _: {}}
    trainer = tiny.trainer("dpo", dataset=row, settings=STEP | {"length_regularization": 0.25}, **options)

    evaluated = trainer.evaluate()["eval_loss"]

    assert [evaluated, trainer.train().training_loss] == pytest.approx(
        [math.log(1 + math.exp(-0.25 * 2))] * 2, abs=1e-5
    )


@pytest.mark.long
def test_length_regularisation_keeps_dpo_from_lengthening_its_answers():
    def mean_length(model):
        return fmean(map(len, tiny.sample(model, [(2,)] * 256, draw_noise(256, 40, [0]), 1.0, [tiny.EOS], 256)))

    def tuned(alpha):
        settings = PLANTED | {"num_train_epochs": 1, "learning_rate": 1e-3, "beta": 0.5, "length_regularization": alpha}
        return tiny.trained(
            "dpo", load_policy("sft"), biased_pairs(), settings=settings, ref_model=load_policy("sft")
        ).model

    answers = biased_pairs().rename_column("rejected_ids", "completion_ids").remove_columns("chosen_ids")
    tiny.trained("sft", dataset=answers, settings=PLANTED).save_model("sft")

    lengths = [mean_length(model) for model in (load_policy("sft"), tuned(0.0), tuned(0.5))]
    assert lengths[1] > lengths[0] + 2 and lengths[2] < lengths[1] - 2


@pytest.mark.parametrize(
    ("stage", "settings", "message"),
    [
        ("reward", {"odin": True, "per_device_train_batch_size": 4}, "4 pairs are too few"),
        ("reward", {"odin": True, "disable_dropout": False}, "needs `disable_dropout`"),
        ("reward", {"odin_length_weight": 2}, "no effect without `odin`"),
        ("reward", {"balance_bin_width": 5}, "no effect without `balance_lengths`"),
        ("reward", {"max_confidence": 1.0}, "needs `confidence_from`"),
        ("reward", {"max_confidence": 1.0, "confidence_from": "."}, "has no margins.jsonl"),
        ("reward", {"confidence_from": "."}, "no effect without `max_confidence`"),
        ("reward", {"random_pair_share": 25}, "from 0 to 10"),
        ("dpo", {"length_regularization": 0.1, "loss_type": ["ipo"]}, "cannot be combined"),
    ],
)
def test_controls_that_could_not_act_are_refused(stage, settings, message):
    with pytest.raises(UserError, match=message):
        tiny.trainer(stage, settings=settings)
