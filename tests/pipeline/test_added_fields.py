"""Recipe keys whose effect no other test shows."""

import json
import shutil
import time
from pathlib import Path

import chat_server
import pytest
import tiny
from tiny_runs import SAMPLE, rows, stages

from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows
from trl_tldr.evaluation.config import EvalConfig
from trl_tldr.evaluation.generation import sample_episodes
from trl_tldr.evaluation.judges import judge_pairs, make_judge
from trl_tldr.models.generation.decoder import Decoder
from trl_tldr.pipeline.running.reporting import read_results
from trl_tldr.pipeline.stages import policy as policy_stage
from trl_tldr.rollouts.task import Task


@pytest.mark.long
def test_the_eval_sections_keys_reach_the_server_and_the_saved_rows(finished, server):
    Path("mine.txt").write_text("Grade {a} for {prompt}")
    keys = {"judge": "openai:m", "judge_mode": "single", "judge_template": "mine.txt", "judge_temperature": 0.3}
    keys |= {"judge_max_tokens": 7, "max_judged_rows": 2, "shown_prompts": 3, "judge_check_rows": None}
    keys |= {"judge_reasoning_effort": "low"}

    with chat_server.serving(lambda _: "[[5]]") as named:
        options = [f"--eval.{key}={value}" for key, value in (keys | {"judge_base_url": named.url}).items()]
        assert main(["eval", "tiny.yaml", *options]) == 0

    sent = {(r["temperature"], r["max_tokens"], r["messages"][0]["content"][:6]) for r in named.requests}
    assert sent == {(0.3, 7, "Grade ")} and not server.requests
    assert {request["reasoning_effort"] for request in named.requests} == {"low"}
    assert stages()["eval"]["judge"]["policies"]["ppo"]["ties"] == 2
    assert {view["post"] for view in rows("run/eval/tokens.jsonl")} == {0, 1, 2}


def run_with(**sections):
    Path("mine.yaml").write_text(json.dumps({"extends": "tiny.yaml", "stages": [*sections, "eval"]} | sections))
    assert main(["run", "mine.yaml"]) == 0


@pytest.mark.long
def test_a_label_stage_samples_at_its_temperature_and_decides_by_its_weights(finished):
    Path("rule.py").write_text("def letters(completions):\n    return [text.count('e') for text in completions]\n")
    label = {"kind": "label", "pairs": 6, "rewards": ["rule.py:letters"], "response_length": 8}
    run_with(fewest=label | {"reward_weights": [-1]})
    cold = {"extends": "tiny.yaml", "cold": label | {"temperature": 1e-6}}
    Path("cold.yaml").write_text(json.dumps(cold))

    assert main(["run", "cold.yaml", "--stages=cold"]) == 2  # two greedy responses tie

    decided = [row for row in rows("run/fewest/verdicts.jsonl") if row["winner"] != "tie"]
    assert decided and all(row[row["winner"]].count("e") == min(row[s].count("e") for s in "ab") for row in decided)
    assert [row["a"] == row["b"] for row in rows("run/cold/verdicts.jsonl")] == [True] * 6


@pytest.mark.long
def test_best_of_n_samples_at_its_temperature_and_ranks_by_its_weights(finished):
    Path("rule.py").write_text("def letters(completions):\n    return [text.count('e') for text in completions]\n")
    most = {"kind": "best_of_n", "rewards": ["rule.py:letters"]}
    fewest, cold = {"reward_weights": [-1]}, {"temperature": 1e-6}

    run_with(most=most, fewest=most | fewest, cold_most=most | cold, cold_fewest=most | fewest | cold)

    def letters(name):
        return sum(row["summary"].count("e") for row in rows(f"run/eval/samples-{name}.jsonl"))

    assert letters("most") > letters("fewest") and letters("cold_most") == letters("cold_fewest")


@pytest.mark.long
def test_a_stage_reads_only_the_labels_that_it_lists(finished):
    label = {"kind": "label", "pairs": 4, "rewards": ["reward"], "response_length": 8}

    run_with(first=label, second=label, again={"kind": "dpo", "labels": ["second"]})

    assert list(stages()["again"]["data"]["labels"]) == ["second"]


@pytest.mark.long
def test_a_policy_stage_loads_its_revision(finished, original, monkeypatch):
    loaded, load = [], policy_stage.load_policy
    monkeypatch.setattr(policy_stage, "load_policy", lambda *at, **options: loaded.append(at) or load(*at, **options))

    run_with(theirs={"kind": "policy", "from": str(original / "base"), "revision": "v2"})

    assert set(loaded) == {(str(original / "base"), "v2")}


def test_a_local_judge_is_quantised_and_decides_as_the_eval_section_says(original):
    def reply(**keys):
        config = EvalConfig(judge=f"hf:{original / 'base'}", judge_max_tokens=2, **keys)
        return make_judge(config.judges, config.judge_settings).compare("post", "one", "two").reply

    assert reply().startswith("P(A)") and len({reply(judge_quantization=bits) for bits in (None, "bf16", "4bit")}) == 3
    assert "cut off" in reply(judge_decide_by="text")


def test_judge_timeout_gives_up_on_a_slow_server(server):
    server.respond = lambda _: time.sleep(0.3) or "[[C]]"

    def winner(seconds):
        config = EvalConfig(judge="openai:m", judge_retries=0, judge_timeout=seconds)
        return judge_pairs(make_judge(config.judges, config.judge_settings), [dict.fromkeys(("prompt", "a", "b"), "x")])

    assert [winner(seconds)[0]["winner"] for seconds in (0.01, 60)] == [None, "tie"]


@pytest.mark.long
def test_cnndm_query_length_cuts_that_split_or_leaves_it_out(finished):
    shutil.copytree(SAMPLE / "comparisons", "pairs")
    news = {"article": "News.\n" * 200, "chosen": "Good.", "rejected": "No."}
    write_rows(Path("pairs/validation_cnndm.jsonl"), [news])
    command = ["eval", "tiny.yaml", "--data.comparisons=pairs", "--reward.from=run/reward", "--output_dir=other"]

    assert main([*command, "--eval.cnndm_query_length=100"]) == 0
    report = stages("other")["eval"]["data"]["cnndm"]
    assert main([*command, "--eval.cnndm_query_length=null"]) == 0

    assert report["shortened"] == 1 and report["lengths"]["prompt"]["max"] <= 100
    assert "cnndm" not in stages("other")["eval"]["data"]


def test_the_lora_keys_shape_the_saved_adapter(recipe):
    keys = {"r": 2, "lora_alpha": 5, "lora_dropout": 0.25, "use_rslora": True, "target_modules": ["dense"]}

    assert main(["sft", "tiny.yaml", "--lora", json.dumps(keys), "--sft.disable_dropout=false"]) == 0

    assert keys.items() <= json.loads(Path("run/sft/adapter_config.json").read_text()).items()


@pytest.mark.parametrize(("limit", "slots"), [(None, 8), (1, 1)])
def test_max_cache_tokens_divides_the_sampling_of_ppo_and_of_eval(limit, slots, monkeypatch):
    sizes, run = [], Decoder.run
    monkeypatch.setattr(Decoder, "run", lambda decoder, progress: sizes.append(decoder.size) or run(decoder, progress))

    tiny.trained("ppo", settings={"max_steps": 1, "num_ppo_epochs": 1, "max_cache_tokens": limit})
    config = EvalConfig(response_length=2, max_cache_tokens=limit)
    task = Task(tiny.tokenizer(), tuple, frozenset([tiny.EOS]), config.response_length)
    sample_episodes(task, tiny.policy(), [(token,) for token in range(2, 10)], config, 0, None)

    assert sizes == [slots] * 2


def test_the_report_reads_no_file_of_the_users_in_the_eval_folder(finished):
    Path("run/eval/mine.calls.jsonl").write_text('{"key": "cut sh')

    assert "mine.calls" not in read_results(Path("run")).rows
