"""No figure rests on a prompt that one of its models was trained on, in whichever run and spelling."""

import shutil
import unicodedata
from pathlib import Path

import pytest
from tiny_runs import rows, stages

from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.pipeline.stages.base import check_stages
from trl_tldr.publish.uploads import gather
from trl_tldr.runs.folder import RunFolder

TRAINED = [f"The café {n} is loud.\nWhy?" for n in range(6)]
RESPELLED = [TRAINED[0], TRAINED[1] + " ", TRAINED[2].replace("\n", "\r\n"), unicodedata.normalize("NFD", TRAINED[3])]
UNSEEN = ["A dog barks.", "A cow moos."]
OTHERS = ["A hen clucks.", "An owl hoots."]


def write_posts(folder, train, validation):
    for split, prompts in (("train", train), ("validation", validation)):
        write_rows(Path(folder, f"{split}.jsonl"), ({"prompt": prompt, "completion": "So."} for prompt in prompts))


@pytest.fixture(scope="module")
def trained(original, tmp_path_factory):
    """A folder with `posts`, and the run `runs/a` on them."""
    folder = tmp_path_factory.mktemp("trained")
    write_posts(folder / "posts", TRAINED, RESPELLED + UNSEEN)
    arguments = ["--data.completions=posts", "--data.comparisons=null", "--output_dir=runs/a", "--stages=sft,eval"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["run", str(original / "tiny.yaml"), *arguments]) == 0
    return folder


@pytest.fixture(autouse=True)
def copied(trained, recipe):
    shutil.copytree(trained, "first")
    write_posts("others", OTHERS, RESPELLED + UNSEEN)


def as_an_earlier_release_stored_it(stage):
    for file in Path(stage).glob(".seen-prompts"):
        file.unlink()


def left_out(*arguments, models=("sft",)):
    """The validation prompts that an evaluation of these stages would leave out."""
    recipe = load_recipe("tiny.yaml", ["--data.completions=others", "--data.comparisons=null", *arguments])
    context = Context(recipe, check_stages(recipe), RunFolder(Path("run")))
    return context.data.prompts(context.stages["eval"], "validation", unseen_by=[*models])[1]["posts_in_training"]


def evaluated(run):
    return [row["prompt"] for row in rows(f"{run}/eval/samples-sft.jsonl")]


def test_other_spellings_of_a_training_prompt_are_left_out():
    assert evaluated("first/runs/a") == UNSEEN
    assert stages("first/runs/a")["eval"]["data"]["summaries"]["posts_in_training"] == 4


def test_a_stage_of_another_run_is_evaluated_as_in_its_own():
    arguments = ["--data.completions=first/posts", "--data.comparisons=null", "--sft.from=first/runs/a/sft"]

    assert main(["run", "tiny.yaml", *arguments, "--stages=eval"]) == 0

    assert evaluated("run") == UNSEEN


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    ("arguments", "models"),
    [
        (["--sft.from=first/runs/a/sft"], ["sft"]),
        (["--sft.from=first/runs/a/sft", "--data.template=Q: {prompt} A:"], ["ppo"]),
        (["--model=first/runs/a/sft"], ["sft"]),
        (["--rival.kind=policy", "--rival.from=first/runs/a/sft"], ["sft", "rival"]),
        (['--rewards=["first/runs/a/sft"]'], ["sft"]),
    ],
)
def test_its_prompts_are_known_wherever_it_is_named_and_on_other_data(arguments, models, is_old):
    if is_old:
        as_an_earlier_release_stored_it("first/runs/a/sft")

    assert left_out(*arguments, models=models) == 4 and left_out() == 0


@pytest.mark.long
@pytest.mark.parametrize("is_old", [False, True])
def test_they_are_passed_on_through_a_second_run(is_old):
    write_posts("second", OTHERS, UNSEEN)
    arguments = ["--data.completions=second", "--model=first/runs/a/sft", "--output_dir=b", "--stages=sft"]
    assert main(["run", "tiny.yaml", *arguments]) == 0
    if is_old:
        as_an_earlier_release_stored_it("b/sft")
    else:
        shutil.rmtree("first")

    assert left_out("--sft.from=b/sft") == 4


def test_a_stage_that_trains_for_longer_keeps_its_list():
    arguments = ["--data.completions=first/posts", "--data.comparisons=null", "--output_dir=first/runs/a"]
    as_an_earlier_release_stored_it("first/runs/a/sft")
    assert main(["sft", "tiny.yaml", *arguments, "--sft.max_steps=3"]) == 0
    shutil.rmtree("first/posts")

    assert left_out("--sft.from=first/runs/a/sft") == 4


def test_a_model_without_a_list_is_taken_to_have_had_the_runs_training_data():
    shutil.copytree("first/runs/a/sft", "download", ignore=shutil.ignore_patterns(".*", "stage.json"))
    write_posts("only-a-test", UNSEEN, UNSEEN)

    assert left_out("--sft.from=download", "--data.completions=first/posts") == 4
    assert left_out("--sft.from=download", "--data.completions=only-a-test") == 0


def test_an_old_stage_whose_data_has_moved_is_treated_so_too():
    as_an_earlier_release_stored_it("first/runs/a/sft")
    Path("first/posts").rename("moved")

    assert (
        left_out("--rival.kind=policy", "--rival.from=first/runs/a/sft", "--data.completions=moved", models=["rival"])
        == 4
    )


def test_an_upload_holds_no_hash_of_a_prompt():
    keys = Path("first/runs/a/sft/.seen-prompts").read_bytes().split()

    with gather(Path("first/runs/a/sft")) as upload:
        contents = [file.read_bytes() for file in Path(upload).rglob("*") if file.is_file()]

    assert keys and contents and not any(key in content for key in keys for content in contents)


def test_a_repeated_prompt_is_counted_once_in_what_a_run_says(capsys):
    write_posts("same", OTHERS, UNSEEN[:1] * 100)

    assert main(["run", "tiny.yaml", "--data.completions=same", "--data.comparisons=null", "--stages=sft,eval"]) == 0

    said = capsys.readouterr().err
    assert "kept 100 of 100 (1 distinct prompt)" in said and "100 validation prompts" not in said
