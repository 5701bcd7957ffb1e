"""Recipes with tools and environments. A tiny model learns to call in SFT, so every turn here is really sampled."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
import tiny_chat
from tiny_runs import rows, stages

import trl_tldr
from trl_tldr.cli import main
from trl_tldr.errors import UserError
from trl_tldr.pipeline.recipe.loading import load_recipe

TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{% for tool in tools %}{{ tool.function.name }}{% endfor %}"
    "<|im_end|>\n{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CALL = '<tool_call>{"name": "peek", "arguments": {}}</tool_call>'  # one token, so that it is quickly learned
CODE = '''
def peek() -> str:
    """Peeks."""
    import secret
    return secret.WORD

def show(row):
    call = {"type": "function", "function": {"name": "peek", "arguments": {}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "q"}]
    return None if row["number"] == 0 else [*turns, {"role": "assistant", "content": "ab"[row["number"] % 2]}]

def says_a(completions):
    return [float(messages[-1]["content"] == "a") for messages in completions]

class Game:
    def reset(self, number):
        self.said = []
        return f" ({number})"

    def get_reply(self, message):
        self.said.append(message)
        return "more"

    def get_reward(self):
        return len(self.said) + self.said.count("a")

def turns_seen(environments):
    return [len(game.said) for game in environments]
'''
RECIPE = f"""
model: base
output_dir: run
stages: [sft, rl, best, eval]
tools: ["task.py:peek"]
max_turns: 3
rewards: ["task.py:says_a"]
data: {{prompts: prompts, chat: true, chat_template: calls.jinja}}
trainer: {{use_cpu: {tiny.ON_CPU}, max_grad_norm: 1.0, adam_epsilon: 1e-8}}
sft: {{demonstrate: "task.py:show", max_train_rows: 9, max_steps: 50, global_batch_size: 4, learning_rate: 2e-2}}
rl: {{kind: ppo, max_steps: 3, global_batch_size: 8, num_generations: 4, num_ppo_epochs: 1, response_length: 60,
  num_sample_generations: 0, learning_rate: 1e-3, save_steps: 1}}
best: {{kind: best_of_n, n: 6, temperature: 1.0}}
eval: {{pool_size: 2, pool_prompts: 2}}
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("episodes")
    tokenizer = tiny_chat.tokenizer(eos=tiny_chat.END)
    tokenizer.add_tokens([CALL])
    tokenizer.save_pretrained(folder / "base")
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 32, "initializer_range": 0.05}
    tiny.policy("llama", **sizes, pad_token_id=None).save_pretrained(folder / "base")
    prompts = [{"prompt": f"Look {number}", "number": number} for number in range(16)]
    tiny_chat.write(folder / "prompts", train=prompts[:12], validation=prompts[12:])
    for name, text in {
        "calls.jinja": TEMPLATE,
        "task.py": CODE,
        "secret.py": "WORD = 'q'",
        "task.yaml": RECIPE,
    }.items():
        (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["run", "task.yaml"]) == 0
    return folder


@pytest.fixture
def task(finished):
    shutil.copytree(finished, ".", dirs_exist_ok=True)


def test_sft_shows_some_prompts_and_rl_calls_the_tool_on_the_others(task):
    shown = rows("run/sft/demonstrations-train.jsonl")
    episodes = trl_tldr.Run.open("run").episodes("rl")

    asked = {episode["prompt"][0]["content"] for episode in episodes}
    assert len(shown) == 9 and len(asked) == 3 and asked.isdisjoint(row["prompt"][0]["content"] for row in shown)
    assert shown[0]["tools"][0]["function"]["name"] == "peek" and stages()["rl"]["data"]["train"]["demonstrated"] == 9
    called = [episode for episode in episodes if episode["calls"] == 1 and episode["completion"] in ("a", "b")]
    assert len(called) > len(episodes) / 2 and called[0]["tokens"] == 4
    assert called[0]["messages"][1] == {"role": "tool", "name": "peek", "content": "q"}
    assert stages()["rl"]["last_log"]["tools/call_frequency"] > 0.5
    assert stages()["sft"]["summary_loss_after"] < 1 < stages()["sft"]["summary_loss_before"]  # a result is not learned


def test_the_evaluation_and_best_of_n_have_turns_too(task):
    policies = stages()["eval"]["policies"]

    assert [own["activity"]["turns/mean"] for own in policies.values()] == [2, 2, 2]
    assert policies["best"]["score"] == 1 and policies["rl"]["tokens"] == 4
    assert rows("run/eval/pool.jsonl")[0]["messages"] and "Calls that fail" in Path("run/report.html").read_text()


@pytest.mark.long
def test_a_rubrics_judge_sees_the_call_and_its_result(task, server):
    shown = '"arguments": {}}</call>\n</turn>\n<turn role="tool" name="peek">\nq\n</turn>'
    server.respond = lambda text: "Yes" if shown in text else "No"

    assert main(["eval", "task.yaml", "--measures", '[{from: "openai:m", rubric: [It peeks.]}]']) == 0

    assert stages()["eval"]["policies"]["rl"]["by_reward"]["judge"]["criteria"]["it_peeks"]["mean"] == 1


@pytest.mark.long
def test_the_model_before_sft_can_be_shown_and_is_doubted_for_nothing(task, capsys):
    assert main(["run", "task.yaml", "--stages", "original,eval"]) == 0

    shown, _, doubts = capsys.readouterr().out.partition("What to doubt")
    assert "Before SFT, says_a was 0.0%" in shown and "riginal" not in doubts


def test_generate_prints_the_conversation(task, capsys):
    Path("asked.txt").write_text("Look 20\n")

    assert main(["generate", "run", "--prompt", "Look 21"]) == 0
    assert "Tool: q" in capsys.readouterr().out
    assert main(["generate", "run", "--prompts", "asked.txt", "--output", "answers.jsonl"]) == 0
    assert [message["role"] for message in rows("answers.jsonl")[0]["messages"]] == ["assistant", "tool", "assistant"]


@pytest.mark.long
def test_a_run_that_was_stopped_ends_with_the_same_weights(task):
    def stop(logs):
        if logs["stage"] == "rl" and logs["step"] == 2:
            raise SystemExit

    weights, episodes = Path("run/rl/model.safetensors").read_bytes(), trl_tldr.Run.open("run").episodes("rl")
    shutil.rmtree("run/rl"), shutil.rmtree("run/eval")
    with pytest.raises(SystemExit):
        trl_tldr.run("task.yaml", only="rl", callbacks=[stop])
    assert list(Path("run/rl").glob("checkpoint-*"))

    resumed = trl_tldr.run("task.yaml", only="rl")

    assert Path("run/rl/model.safetensors").read_bytes() == weights != Path("run/sft/model.safetensors").read_bytes()
    assert resumed.episodes("rl") == episodes


@pytest.mark.slow
def test_a_run_that_is_killed_at_random_moments_ends_as_the_unbroken_one(task):
    options = ["--runs=1", "--kills=6", "--rl.max_steps=30"]

    [outcome] = json.loads(tiny.run_python(tiny.SCRIPTS / "kill_and_resume.py", "kills", "task.yaml", *options).stdout)

    assert len(outcome["kills"]) >= 4 and outcome["differing"] == []


def test_a_changed_tool_is_noticed_and_the_saved_recipe_is_not(task, capsys):
    assert main(["run", "run"]) == 0
    Path("secret.py").write_text("WORD = 'z'")

    assert main(["run", "task.yaml"]) == 2
    assert "the module secret" in capsys.readouterr().err


@pytest.mark.long
def test_an_environment_from_python_rewards_beside_the_listed_rewards(task):
    code = {}
    exec(CODE, code)
    keys = {"output_dir": "game", "sft.from": "run/sft", "sft.demonstrate": None, "stages": ["sft", "rl", "eval"]}
    keys |= {"environment": code["Game"], "rewards": [code["turns_seen"]], "reward_weights": [2.0], "max_turns": 2}

    run = trl_tldr.run("task.yaml", keys | {"rl.max_steps": 1, "rl.tools": None})

    [episode, *_], [sample, *_] = run.episodes("rl"), rows("game/eval/samples-sft.jsonl")
    assert (
        episode["prompt"][0]["content"].endswith(")") and episode["stop_reason"] == "max_turns" and not episode["calls"]
    )
    assert episode["score"] == 2 * 2 + episode["rewards"]["Game"] and episode["rewards"]["Game"] >= 2
    assert sample["prompt"][0]["content"] == "Look 12 (12)" and sample["calls"] == 1
    assert sample["score"] == 2 * 1 + sample["rewards"]["Game"]
    assert run.summary["stages"]["eval"]["scored_by"] == {"turns_seen": 2, "Game": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data.chat_template null", "trl:qwen2_5"),
        ("--data.chat false", "data.chat: true"),
        ("--tools null", "`max_turns` has no effect"),
        ("--tools peek", "must name code"),
        ("--tools task.py:show", "`show` cannot be described"),
        ("--rl.max_turns 2", "at the top level"),
        ("--max_turns 0", "`max_turns`"),
        ("--sft.demonstrate task.py:says_a", "`sft.demonstrate` failed on"),
        ("--stages sft,votes --votes.kind label --votes.rewards task.py:says_a", "cannot label episodes"),
    ],
)
def test_a_mistake_is_named_before_any_training(options, message, task, capsys):
    assert main(["run", "task.yaml", "--output_dir", "other", *options.split()]) == 2

    assert message in capsys.readouterr().err and not Path("other/sft/model.safetensors").exists()


@pytest.mark.long
@pytest.mark.skipif("TRL_TLDR_DATA" not in os.environ, reason="TRL_TLDR_DATA names no folder of real data.")
def test_sft_reads_published_tool_calls_as_they_are(task):
    source = Path(os.environ["TRL_TLDR_DATA"], "tool_calls")
    tiny.policy("llama", vocab_size=328, max_position_embeddings=32768, pad_token_id=None).save_pretrained("base")
    data = {"completions": str(source), "chat_template": "trl:qwen2_5"}
    sft = {
        "max_steps": 1,
        "global_batch_size": 1,
        "max_eval_rows": 1,
        "assistant_only_loss": True,
        "use_cpu": tiny.ON_CPU,
    }

    run = trl_tldr.run({"model": "base", "output_dir": "calls", "stages": ["sft"], "data": data, "sft": sft})

    accounts = run.summary["stages"]["sft"]["data"].values()
    assert sum(account["kept"] for account in accounts) == 265 and not any(account["dropped"] for account in accounts)


def test_a_saved_runs_environment_gives_way_only_with_its_reward(task):
    Path("other.py").write_text(CODE)
    saved = {"model": "base", "environment": "task.py:Game", "rewards": ["task.py:says_a", "task.py:Game"]}
    Path("run/recipe.yaml").write_text(json.dumps(saved))

    with pytest.raises(UserError, match="also among its `rewards`"):
        load_recipe("run/recipe.yaml", {"environment": "other.py:Game"})
    changed = load_recipe("run/recipe.yaml", {"environment": "other.py:Game", "rewards": ["task.py:says_a"]})

    assert changed.rewards == ["task.py:says_a", "other.py:Game"]


def test_a_gain_over_a_start_without_the_tool_is_not_credited_to_training(task):
    keys = ["--output_dir=given", "--stages=sft,rl,eval", "--sft.from=run/sft", "--sft.demonstrate=null"]
    keys += ["--tools=null", "--rl.tools=task.py:peek", "--rl.max_steps=1"]

    assert main(["run", "task.yaml", *keys]) == 0

    assert "rl has other tools than SFT" in Path("given/report.html").read_text()
    assert "other tools" not in Path("run/report.html").read_text()
