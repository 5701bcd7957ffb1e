"""Whole runs on other tasks than the paper's: chats, prompts with rewards, and other architectures."""

import json
import re
import sys
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import datasets
import pytest
import tiny
import tiny_chat
import torch
from architectures import tiny_model
from tiny_chat import END, LAYOUTS, VOCABULARY, said
from tiny_runs import rows, stages
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_tldr.cli import main
from trl_tldr.models.compute import forward
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.pipeline.running.runner import check_stages

TRAINER = f"""
output_dir: run
trainer: {{max_steps: 2, global_batch_size: 4, learning_rate: 1e-2, use_cpu: {tiny.ON_CPU}, logging_steps: 1}}
ppo: {{num_generations: 2, response_length: 7, num_sample_generations: 1, per_device_eval_batch_size: 2}}
eval: {{pool_size: 4, pool_prompts: 3, temperature: 1}}
"""
CHAT = "model: base\nstages: [reward, ppo, eval]\ndata: {comparisons: pairs}" + TRAINER
CHECKED = "model: base\nstages: [ppo, eval]\ndata: {prompts: questions, chat: true}" + TRAINER
CHECKED += "rewards: ['checks.py:correct']\n"
CHECKS = """
def correct(completions, answer):
    assert all(type(number) is int for number in answer)
    return [float(len(reply["content"]) % 2 == number % 2) for [reply], number in zip(completions, answer)]

def sometimes(completion_ids, answer, scale=1):
    return [scale * len(ids) if number % 2 else None for ids, number in zip(completion_ids, answer)]
"""


@pytest.fixture(autouse=True)
def task():
    tiny_chat.save_model("base")
    hh = {split: map(LAYOUTS["hh"], tiny_chat.pairs(8, seed)) for seed, split in enumerate(("train", "validation"))}
    tiny_chat.write("pairs", **hh)
    questions = [{"question": f"What is {number}?", "answer": number} for number in range(14)]
    tiny_chat.write("questions", train=questions[:8], validation=questions[8:])
    Path("checks.py").write_text(CHECKS)


def run(recipe, *overrides, status=0):
    Path("task.yaml").write_text(recipe)
    assert main(["run", "task.yaml", *overrides]) == status
    return stages() if status == 0 else None


def page():
    assert main(["report", "run"]) == 0
    return re.sub(r"<(style|script).*?</\1>|<[^>]*>", " ", Path("run/report.html").read_text(), flags=re.S)


@pytest.mark.long
def test_everyone_gives_a_chat_reward_model_the_ids_that_it_trained_on(monkeypatch):
    """The policy answers with each pair's chosen response, and the judge is asked about the same pairs."""
    tokenizer, seen, layout_for = tiny_chat.tokenizer(), [], forward.layout_for
    pairs = tiny_chat.pairs(4)
    tiny_chat.write("pairs", train=pairs, validation=pairs)
    replies = {tuple(ids(tokenizer, row["prompt"], add_generation_prompt=True)): row["chosen"] for row in pairs}

    def sample(_, prompts, *__):
        texts = (replies[prompt][0]["content"] + END for prompt in prompts)
        return tiny.Scripted(lambda _: map(tokenizer.encode, texts)).sample(prompts)

    def watch(model, sequences, *more):
        if hasattr(model, "score") and sys._getframe(1).f_code.co_name == "scores":
            seen.extend(map(tuple.__add__, sequences.prompts, sequences.completions))
        return layout_for(model, sequences, *more)

    def read_by(*command):
        seen.clear()
        assert main(list(command)) == 0
        return set(seen)

    monkeypatch.setattr("trl_tldr.models.generation.native.NativeSampler.sample", sample)
    monkeypatch.setattr(forward, "layout_for", watch)
    monkeypatch.setattr("trl_tldr.pipeline.context.rows.RunData._unseen", lambda *given: (given[3], 0))
    Path("task.yaml").write_text(CHAT.replace("response_length: 7", "response_length: 30"))
    sides = [
        {"prompt": row["prompt"], "a": row["chosen"][0]["content"], "b": row["rejected"][0]["content"]} for row in pairs
    ]
    tiny_chat.write(".", judged=sides)
    chosen, rejected = (
        {tuple(ids(tokenizer, r["prompt"] + r[side])) for r in pairs} for side in ("chosen", "rejected")
    )

    assert read_by("reward", "task.yaml") == chosen | rejected
    assert read_by("ppo", "task.yaml") == chosen
    assert read_by("eval", "task.yaml") == chosen | rejected
    assert read_by("judge", "judged.jsonl", "--judge", "reward:run/reward", "--output=v.jsonl") == chosen | rejected


def ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


@pytest.mark.long
@pytest.mark.parametrize("options", [[], ["--lora.r", "2"]], ids=["whole", "lora"])
def test_a_chat_run_needs_only_comparisons(options, capsys):
    figures = run(CHAT, "--stages", "reward,ppo,dpo,eval", *options)

    assert list(figures) == ["original", "reward", "ppo", "dpo", "eval"]
    assert list(figures["eval"]["policies"]) == ["original", "ppo", "dpo"] and figures["eval"]["pairs"] == 8
    samples, text = rows("run/eval/samples-ppo.jsonl"), page()
    assert samples[1]["prompt"] == tiny_chat.pairs(8, 1)[1]["prompt"] and max(row["tokens"] for row in samples) == 7
    assert not re.search("summar|ROUGE|SFT|post", text) and "the original model" in text
    assert len(rows("run/ppo/samples/step-0.jsonl")) == 2
    capsys.readouterr()
    assert main(["run", "run/recipe.yaml"]) == 0 and stages() == figures


def test_a_checked_answer_is_measured_before_and_after(capsys):
    evaluation = run(CHECKED)["eval"]

    for name in ("original", "ppo"):
        samples, figures = rows(f"run/eval/samples-{name}.jsonl"), evaluation["policies"][name]
        right = [len(row["summary"]) % 2 == number % 2 for number, row in enumerate(samples)]
        assert figures["rewards"] == {"correct": fmean(right)} and "rougeL" not in figures
        attempts = [row["rewards"]["correct"] for row in rows(f"run/eval/attempts-{name}.jsonl")]
        rates = {row["k"]: row["rate"] for row in figures["pass_at"]["correct"]}
        assert rates[1] == pytest.approx(fmean(attempts)) and len(attempts) == 12
        assert rates[4] == pytest.approx(fmean(max(attempts[at : at + 4]) for at in (0, 4, 8)))
    shown = capsys.readouterr()
    assert "correct=" in shown.err and "pass@4" in shown.out and "PPO took correct from" in page()


@pytest.mark.long
def test_the_recipes_rewards_serve_every_stage_that_names_none(server):
    server.respond = lambda text: f"[[{1 + len(text) % 10}]]"
    tiny_chat.save_model("other", tiny.scorer("bert", vocab_size=VOCABULARY), template=None, specials=())
    listed = [
        "other",
        {"from": "checks.py:sometimes", "args": {"scale": 2}, "name": "twice"},
        {"from": "trl.rewards:get_soft_overlong_punishment", "args": {"max_completion_len": 8, "soft_punish_cache": 4}},
        "openai:grader",
    ]
    more = f"rewards: {json.dumps(listed)}\nreward_weights: [1, 0.5, 2, 0.1]\nbest: {{kind: best_of_n, n: 2}}\n"

    evaluation = run(CHECKED.rpartition("rewards:")[0] + more, "--stages", "ppo,best,eval", "--eval.pool_size=2")[
        "eval"
    ]

    for number, row in enumerate(rows("run/eval/samples-best.jsonl")):
        model, twice, overlong, grade = row["rewards"].values()
        model = model or 0  # which has no score if no response ends
        assert twice == (2 * row["tokens"] if number % 2 else None) and overlong == min(0, (4 - row["tokens"]) / 4)
        assert (
            row["score"] == pytest.approx(model + 0.5 * (twice or 0) + 2 * overlong + 0.1 * grade) and 1 <= grade <= 10
        )
    assert evaluation["policies"]["ppo"]["by_reward"]["twice"]["unscored"] == 3
    assert "rewards/judge/mean" in json.loads(Path("run/ppo/trainer_state.json").read_text())["log_history"][0]
    asked = len(server.requests)
    assert main(["eval", "run/recipe.yaml"]) == 0 and len(server.requests) == asked and "did not apply" in page()


@pytest.mark.long
def test_prompts_that_no_reward_applies_to_are_left_out_and_counted():
    evaluation = run(CHECKED, "--rewards", "checks.py:sometimes")["eval"]

    assert (evaluation["posts"], evaluation["unscored_posts"]) == (3, 3) and "3 prompts are left out" in page()


@pytest.mark.long
def test_without_references_the_judge_compares_with_the_start(server):
    judged = run(CHECKED, "--eval.judge", "openai:m")["eval"]["judge"]

    before, verdicts = rows("run/eval/samples-original.jsonl"), rows("run/eval/verdicts-ppo.jsonl")
    assert list(judged["policies"]) == ["ppo"] and [row["b"] for row in verdicts] == [row["summary"] for row in before]
    assert "against the original model" in page()


@pytest.mark.long
def test_a_second_round_keeps_its_conversations():
    more = "labels: {kind: label, start: ppo, pairs: 4, rewards: [reward]}\nagain: {kind: reward, start: reward}\n"

    figures = run(CHAT + more, "--stages", "reward,ppo,labels,again")

    assert figures["again"]["data"]["labels"]["labels"]["kept"] == figures["labels"]["decided"]
    assert all(isinstance(row["prompt"], list) for row in rows("run/labels/verdicts.jsonl"))


@pytest.mark.long
def test_a_base_model_learns_a_borrowed_template(capsys):
    tiny_chat.save_model("plain", template=None, specials=())
    tiny_chat.write("talks", **{s: [{"messages": said(f"{s} {n}", "b")} for n in range(4)] for s in ("train", "val")})
    options = ["--model=plain", "--data.chat_template=base", "--data.completions=talks"]
    run(CHAT, *options, status=2)
    assert "need an sft stage" in capsys.readouterr().err

    evaluation = run(CHAT, *options, "--stages=sft,reward,ppo,eval")["eval"]

    model, tokenizer = AutoModelForCausalLM.from_pretrained("run/ppo"), AutoTokenizer.from_pretrained("run/ppo")
    assert tokenizer.convert_tokens_to_ids(END) in model.generation_config.eos_token_id
    assert model.config.vocab_size == VOCABULARY + 2 and evaluation["policies"]["reference"]["eos_rate"] == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("--rewards=[{from: 'checks.py:correct', args: {x: 1}}]", "cannot be made with the `args`"),
        ("--rewards=[{from: 'checks.py:correct', columns: {answer: gold}}]", "is to read 'gold'"),
        ("--rewards=[{name: x}]", "needs `from`"),
        ("--rewards=trl.rewards:accuracy_reward", "missing a required argument: 'solution'"),
        ("--rewards=null", "or name other `rewards`"),
        ("--reward_weights=[1,2]", "one entry for each"),
        ("--data.prompts=null", "needs `data.prompts`"),
    ],
)
def test_a_mistake_in_the_task_shows_before_any_work(override, message, capsys):
    run(CHECKED, override, status=2)

    assert message in capsys.readouterr().err and not Path("run/ppo").exists()


@pytest.mark.long
def test_generate_answers_as_the_plain_model_does_in_the_runs_format(capsys):
    run(CHECKED, "--stages=ppo", "--data.system_prompt=S")
    model, tokenizer = AutoModelForCausalLM.from_pretrained("run/ppo"), AutoTokenizer.from_pretrained("run/ppo")
    asked = ids(tokenizer, [{"role": "system", "content": "S"}, *said("What is 8?")], add_generation_prompt=True)
    written = model.generate(torch.tensor([asked]), max_new_tokens=7, do_sample=False, eos_token_id=[0, 2])
    expected = tokenizer.decode(written[0, len(asked) :], skip_special_tokens=True).strip()
    Path("lines.txt").write_text("What is 8?\n\nOther\n")
    capsys.readouterr()

    assert main(["generate", "run", "--prompt", "What is 8?", "--temperature=0"]) == 0
    assert capsys.readouterr().out == expected + "\n"
    for file, count in (("questions/validation.jsonl", 6), ("lines.txt", 2)):
        assert main(["generate", "run", "--prompts", file, f"--output={count}.jsonl", "--temperature=0"]) == 0
        assert len(answers := rows(f"{count}.jsonl")) == count and answers[0]["response"] == expected
    assert (
        rows("6.jsonl")[0]["answer"] == 8 and main(["generate", "run", "--prompts=lines.txt", "--output=6.jsonl"]) == 2
    )


@pytest.mark.long
def test_samples_and_figures_reach_tensorboard():
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    evaluation = run(CHECKED, "--trainer.report_to=tensorboard")["eval"]

    trained, evaluated = (
        accumulator.EventAccumulator(str(next(Path("run", stage).rglob("events.*")))).Reload()
        for stage in ("ppo", "eval")
    )
    [point] = evaluated.Scalars("eval/policies/ppo/rewards/correct")
    assert point.value == pytest.approx(evaluation["policies"]["ppo"]["rewards"]["correct"])
    assert b"What is 8?" in evaluated.Tensors("samples/ppo/text_summary")[0].tensor_proto.string_val[0]
    assert "completions/text_summary" in trained.Tags()["tensors"]


@pytest.mark.parametrize("tracker", ["wandb", "trackio"])
def test_the_evaluation_is_a_run_of_its_own_in_a_tracker(tracker, monkeypatch):
    from trl_tldr.publish.trackers import log_evaluation

    calls = []
    methods = {name: lambda *a, _name=name, **k: calls.append((_name, a or k)) for name in ("init", "log", "finish")}
    monkeypatch.setitem(sys.modules, tracker, SimpleNamespace(run=True, Table=lambda dataframe: dataframe, **methods))
    settings = SimpleNamespace(run_name="run-eval", project="p", trackio_space_id=None, hub_private_repo=None)

    log_evaluation([tracker], settings, Path(), {"a": 1.0}, {"samples/ppo": "table"})

    assert [name for name, _ in calls] == ["init", "log", "log", "finish"] and calls[0][1]["name"] == "run-eval"
    assert [given[0] for _, given in calls[1:3]] == [{"a": 1.0}, {"samples/ppo": "table"}]


FAMILIES = (
    "llama llama4_text llama4 qwen2 qwen3 qwen2_moe qwen3_moe gemma2 gemma3_text gemma3 mistral mixtral phi3 olmo "
)
FAMILIES = (FAMILIES + "olmo2 olmo3 granite smollm3 lfm2 gemma4_text gpt_oss mamba").split()


@pytest.mark.long
@pytest.mark.parametrize("options", [[], ["--lora.r=2"]], ids=["whole", "lora"])
@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n == "granite" else pytest.mark.slow) for n in FAMILIES])
def test_a_family_goes_through_a_whole_recipe(name, options):
    if options and name == "mamba":
        pytest.skip("peft does not adapt all of its linear layers")
    model = tiny_model(name)
    model.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
    tiny_chat.save_model("base", model)
    answers = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in tiny_chat.pairs(12, 2)]
    tiny_chat.write("talks", train=answers[:8], validation=answers[8:])

    figures = run(CHAT, "--stages=sft,reward,ppo,dpo,eval", "--data.completions=talks", "--eval.pool_size=2", *options)

    assert figures["sft"]["summary_loss_after"] < figures["sft"]["summary_loss_before"]
    assert all(figures["eval"]["policies"][policy]["kl"] > 0 for policy in ("ppo", "dpo"))


@pytest.mark.long
def test_a_reward_function_may_be_called_reward():
    Path("checks.py").write_text("def reward(completion_ids):\n    return [len(ids) for ids in completion_ids]\n")
    Path("task.yaml").write_text(CHECKED.replace("checks.py:correct", "checks.py:reward"))

    assert main(["run", "task.yaml"]) == 0 and stages()["eval"]["policies"]["ppo"]["score"] > 0


@pytest.fixture
def hub_datasets(monkeypatch):
    """Each folder of the test is on the Hub too, as org/FOLDER."""

    def load_dataset(name):
        files = Path(name.removeprefix("org/")).iterdir()
        lines = {file.stem: file.read_text().splitlines() for file in files}
        return {split: datasets.Dataset.from_list([*map(json.loads, own)]) for split, own in lines.items()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)


@pytest.mark.parametrize(
    ("data", "length"),
    [
        ("comparisons: chats", 256),
        ("comparisons: org/chats", 256),
        ("prompts: org/chats", 256),
        ("comparisons: ['bundled:comparisons', org/chats]", 256),
        ("prompts: blank-at-first", 256),
        ("prompts: questions", 53),
        ("prompts: org/questions", 53),
    ],
)
def test_where_no_length_is_set_chats_get_one_that_suits_them_wherever_they_are(data, length, hub_datasets):
    tiny_chat.write("chats", train=tiny_chat.pairs(2))
    tiny_chat.write("blank-at-first", train=[{"prompt": said("")}, {"prompt": said("cat")}])
    Path("task.yaml").write_text(f"model: base\nstages: [ppo, eval]\ndata: {{{data}}}\nrewards: ['checks.py:correct']")

    built = check_stages(load_recipe("task.yaml"))

    assert [built[name].config.response_length for name in ("ppo", "eval")] == [length] * 2


def test_chats_are_not_answered_at_the_papers_length_because_the_hub_failed_once(hub_datasets, monkeypatch, capsys):
    def failing_once(name, working=datasets.load_dataset):
        monkeypatch.setattr(datasets, "load_dataset", working)
        raise ConnectionError("timed out")

    monkeypatch.setattr(datasets, "load_dataset", failing_once)
    tiny_chat.write("chats", train=tiny_chat.pairs(4), validation=tiny_chat.pairs(2, seed=1))

    run(CHECKED.replace("questions, chat: true", "org/chats").replace("response_length: 7, ", ""), status=2)

    assert "could not be read when the length of a response was chosen" in capsys.readouterr().err


def test_a_prompt_that_sft_learned_as_an_earlier_turn_is_left_out_of_the_figures():
    train = [{"messages": said(f"q{n}", "a", "more", "b")} for n in range(4)]
    tiny_chat.write("talks", train=train, validation=[{"messages": said(f"q{n}", "a")} for n in (2, 3, 4)])
    Path("task.yaml").write_text("model: base\nstages: [sft]\ndata: {completions: talks}" + TRAINER)

    assert main(["run", "task.yaml"]) == 0 and stages()["sft"]["data"]["validation"]["posts_in_training"] == 2


def test_a_reward_model_whose_template_refuses_the_prompts_is_named_before_any_training(capsys):
    strict = "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + tiny_chat.TEMPLATE
    tiny_chat.save_model("strict", tiny.scorer(vocab_size=VOCABULARY), template=strict)
    Path("task.yaml").write_text(CHECKED)

    assert main(["run", "task.yaml", "--rewards=strict", "--data.system_prompt=S"]) == 2
    assert "`strict` cannot read the prompts" in capsys.readouterr().err and not Path("run/ppo").exists()
