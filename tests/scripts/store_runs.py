"""Write an archive for tests/stored with the release that is first on the path.

PYTHONPATH=RELEASE:RELEASE/tests python tests/scripts/store_runs.py tests/stored/NAME.tar.xz
"""

import json
import os
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import chat_server
import tiny_chat

from trl_tldr import PPOTrainer
from trl_tldr.cli import main

RECIPE = """
model: base
output_dir: run
stages: [sft, ppo, eval]
lora: {r: 2}
rewards: ["rules/rewards.py:vowels", "trl_tldr.rewards:correct_number", "openai:grader"]
data: {summaries: chats, prompts: questions, chat: true}
trainer: {max_steps: 2, global_batch_size: 4, learning_rate: 1e-2, use_cpu: true, save_steps: 1}
ppo: {advantage_estimator: grpo, num_generations: 2, response_length: 7, num_sample_generations: 0,
  missing_eos_penalty: 1}
eval: {judge: "openai:judge", temperature: 1, pool_size: 2, pool_posts: 2}
"""
REWARDS = """from helpers import VOWELS


def vowels(completions):
    return [sum(letter in VOWELS for letter in reply["content"]) for [reply] in completions]
"""


def respond(question):
    """A grade or a verdict that depends on the answers alone."""
    lengths = [len(answer) for answer in chat_server.answers_in(question)]
    return f"[[{1 + lengths[0] % 10}]]" if len(lengths) == 1 else "[[A]]" if lengths[0] > lengths[1] else "[[B]]"


def write_inputs():
    tiny_chat.save_model("base")
    chats = [{"messages": row["prompt"] + row["chosen"]} for row in tiny_chat.pairs(12)]
    questions = [{"prompt": f"What is {number} + 1?", "answer": number + 1} for number in range(12)]
    for folder, rows in (("chats", chats), ("questions", questions)):
        tiny_chat.write(folder, train=rows[:8], validation=rows[8:])
    Path("rules").mkdir()
    Path("rules/rewards.py").write_text(REWARDS)
    Path("rules/helpers.py").write_text('VOWELS = "aeiou"\n')
    Path("chat.yaml").write_text(RECIPE)


def write_runs():
    def interrupt_second_rollout(self, *inputs, step=PPOTrainer.training_step):
        if self.state.global_step == 1:
            raise KeyboardInterrupt
        return step(self, *inputs)

    assert main(["run", "chat.yaml"]) == 0
    Path("run").rename("finished")
    with patch.object(PPOTrainer, "training_step", interrupt_second_rollout):
        assert main(["run", "chat.yaml"]) == 130
    Path("run").rename("half-done")
    Path("finished/report.html").unlink()  # its charts are most of the bytes


def make_paths_relative():
    for file in (file for file in Path().rglob("*") if file.suffix in (".json", ".md", ".yaml")):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
    for file in Path().rglob("sizes.json"):
        sizes = {name: (file.parent / name).stat().st_size for name in json.loads(file.read_text())}
        file.write_text(json.dumps(sizes, indent=2))


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if "__pycache__" in member.name else member


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with TemporaryDirectory() as folder, chat_server.serving(respond) as server:
        os.chdir(folder)
        os.environ.update(OPENAI_API_KEY=chat_server.KEY, OPENAI_BASE_URL=server.url)
        write_inputs()
        write_runs()
        make_paths_relative()
        with tarfile.open(target, "w:xz") as archive:
            archive.add(".", filter=anonymous)
