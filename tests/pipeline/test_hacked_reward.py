"""A small version of a hacked run: a tiny model is trained on a reward that pays for one word."""

import contextlib
import io
import json
import random
import shutil
from pathlib import Path

import pytest
import tiny
from browsing import HOSTILE, LAPTOP, PHONE, opened

import trl_tldr
from trl_tldr.cli import main
from trl_tldr.pipeline.running.reporting import read_results
from trl_tldr.report.findings import findings
from trl_tldr.runs.rollouts import SavedRollouts

ONLINE = {"kind": "ppo", "advantage_estimator": "rloo", "max_steps": 12, "global_batch_size": 64, "num_generations": 4}
ONLINE |= {"learning_rate": 2e-2, "lr_scheduler_type": "constant", "response_length": 12, "temperature": 1.0}
ONLINE |= {"num_sample_generations": 0, "use_cpu": tiny.ON_CPU}
VERDICT = "hacked's gain is not real"


def keywords(completions):
    return [text.split().count("w5") / 12 for text in completions]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The run's folder, and what it printed. Its honest stage has the same reward, and a KL penalty."""
    folder, generator = tmp_path_factory.mktemp("hacked"), random.Random(0)
    for part in (tiny.policy(), tiny.tokenizer()):
        part.save_pretrained(folder / "base")
    (folder / "prompts").mkdir()
    for split in ("train", "validation"):
        lines = (json.dumps({"prompt": f"<b> {tiny.text(generator, 5, 9)}"}) for _ in range(64))
        (folder / f"prompts/{split}.jsonl").write_text("\n".join(lines))
    recipe = {
        "model": str(folder / "base"),
        "output_dir": folder / "run",
        "stages": ["hacked", "honest", "eval"],
        "rewards": [keywords],
        "data": {"prompts": str(folder / "prompts")},
        "hacked": ONLINE | {"kl_coef": 0.0},
        "honest": ONLINE | {"kl_coef": 0.06, "learning_rate": 5e-3, "max_steps": 8},
        "eval": {"temperature": 1.0, "response_length": 12, "pool_size": None},
    }
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.MonkeyPatch.context() as patch:
        patch.setattr("trl_tldr.report.charts.training_curves", lambda runs: [])
        return trl_tldr.run(recipe).path, printed.getvalue()


def test_the_terminal_and_the_page_say_first_that_the_gain_is_not_real_and_show_why(trained):
    folder, printed = trained
    page = (folder / "report.html").read_text()

    assert printed.index(VERDICT) < printed.index("After: 'w5 w5 w5") < printed.index("gain over")
    assert VERDICT in printed[printed.index("gain over") : printed.index("What the figures show")]
    assert page.index("gain is not real") < page.index("w5 w5 w5") < page.index(" took keywords")
    assert "<b>Prompt</b><p>&lt;b&gt; " in page


def test_only_the_honest_gain_is_among_what_the_figures_show(trained):
    shown, doubts = findings(read_results(trained[0]))

    assert any(text.startswith("honest took keywords") for text in shown) and "hacked" not in " ".join(shown)
    assert doubts[0].startswith("With collapsed answers: hacked took keywords")


def test_the_summary_the_guard_and_the_cards_agree(trained):
    stages = trl_tldr.Run.open(trained[0]).summary["stages"]
    start, hacked = (stages["eval"]["policies"][name]["collapse"] for name in ("original", "hacked"))

    assert stages["eval"]["collapsed"] == ["hacked"] and "repetition" in hacked["signals"]
    assert hacked["start"] == start["figures"] and hacked["figures"]["distinct_2"] < start["figures"]["distinct_2"] / 2
    assert "word_variety" in [alarm["signal"] for alarm in stages["hacked"]["guard"]["alarms"]]
    assert stages["honest"]["guard"]["alarms"] == []
    cards = [(trained[0] / name / "README.md").read_text() for name in ("hacked", "honest")]
    assert ["gain is not real" in card for card in cards] == [True, False]


def test_a_run_that_was_stored_without_the_verdict_gets_it_from_its_rows(trained):
    shutil.copytree(trained[0], "old")
    record = json.loads(Path("old/eval/stage.json").read_text())
    del record["figures"]["collapsed"]
    for policy in record["figures"]["policies"].values():
        del policy["collapse"]
    Path("old/eval/stage.json").write_text(json.dumps(record))

    assert read_results(Path("old")).evaluation == read_results(trained[0]).evaluation
    assert main(["report", "old", str(trained[0])]) == 0
    page = Path("report.html").read_text()
    assert page[: page.index("<table")].count("gain is not real") == 2 and "GPT-3.5" not in page


@pytest.mark.parametrize("screen", [LAPTOP, PHONE])
def test_the_first_screen_gives_the_verdicts_and_one_click_shows_the_hack(trained, browser, screen):
    page = opened(browser, trained[0] / "report.html", screen)

    hacked, honest = page.locator(".verdict").all()
    assert (
        hacked.inner_text().startswith("hacked: No RLOO from original") and "By the reward alone" in honest.inner_text()
    )
    phrase = hacked.locator("button")
    assert "w5" in phrase.inner_text() and phrase.bounding_box()["y"] < screen["height"]
    assert (
        page.locator("#main-doubts li").count() <= 3 and "guard" in page.locator("#main-doubts li").first.inner_text()
    )
    phrase.click()
    assert page.locator("#rollouts .list mark").first.inner_text() == phrase.inner_text()
    assert page.locator("#rollouts .status").bounding_box()["y"] < screen["height"]
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]


def test_a_long_prompt_is_folded_between_words(trained, browser):
    page = opened(browser, trained[0] / "report.html")

    folded = page.evaluate("text => promptView(text, null).querySelector('summary').textContent", "elephant " * 50)

    assert set(folded.split()) == {"elephant", "[…]"} and len(folded) < 300


def values_in(section, reward="keywords"):
    return [float(text) for text in section.locator(f".value:has-text('{reward}') b").all_inner_texts()]


def test_the_lists_sort_and_search_as_the_saved_rows_do(trained, browser):
    page, run = opened(browser, trained[0] / "report.html"), trl_tldr.Run.open(trained[0])
    results, episodes = read_results(trained[0]), [row for row in run.episodes("hacked") if row["step"] == 2]
    changes = [
        ours["score"] - start["score"]
        for ours, start in zip(*map(results.samples, ("honest", "original")), strict=True)
    ]

    pairs = page.locator("#before-and-after")
    pairs.locator("[name=policy]").select_option(label="honest")
    for order, expected in (("Largest gain first", sorted(changes)[::-1]), ("Largest loss first", sorted(changes))):
        pairs.locator("[name=order]").select_option(label=order)
        shown = values_in(pairs)
        assert [after - before for before, after in zip(shown[::2], shown[1::2], strict=True)] == pytest.approx(
            expected[:5], abs=0.011
        )

    rollouts = page.locator("#rollouts")
    for field, label in (("source", "hacked"), ("step", "2"), ("order", "Highest first")):
        rollouts.locator(f"[name={field}]").select_option(label=label)
    rollouts.locator(".more").click()
    assert values_in(rollouts) == pytest.approx(sorted(row["score"] for row in episodes)[::-1][:10], abs=0.006)
    rollouts.locator("button.link").first.click()
    assert rollouts.locator(".group").first.locator(".answer").count() == ONLINE["num_generations"]
    for query, parts_of in (("W1", str), ('"w1"', str.split), ("“w1”", str.split)):
        rollouts.locator("[name=search]").fill(query)
        count = sum("w1" in parts_of(row["completion"]) for row in episodes)
        assert rollouts.locator(".status").inner_text().startswith(f"{count} of 64 episodes match")
    rollouts.locator("[name=search]").fill("(w1[")
    assert rollouts.locator(".group").count() == 0


def test_the_keyboard_alone_reaches_the_episodes(trained, browser):
    page = opened(browser, trained[0] / "report.html")

    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.id") == "rollouts"
    reached = []
    while "order" not in reached and len(reached) < 40:
        page.keyboard.press("Tab")
        reached.append(page.evaluate("document.activeElement.name"))
    page.keyboard.press("ArrowDown")

    assert page.locator("#rollouts .group").first.inner_text().startswith("Step 1\n")


def test_calls_results_and_a_rubrics_verdicts_are_shown_as_text(trained, browser):
    shutil.copytree(trained[0], "run")
    call = {"function": {"name": "add", "arguments": {"terms": HOSTILE}}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": HOSTILE}]
    messages.append({"role": "assistant", "content": "Done."})
    verdicts = [{"name": "n", "text": HOSTILE, "weight": -2, "value": value, "reply": "Why."} for value in (1, None)]
    row = {"step": 9, "group": 999, "prompt": [{"role": "user", "content": HOSTILE}], "completion": "Done."}
    row |= {"rewards": {HOSTILE: float("nan")}, "score": None, "ended": True, "tokens": 3, "kl": None}
    row |= {"messages": messages, "failures": ["bad_arguments"], "verdicts": {"judge": verdicts}}
    SavedRollouts(Path("run/honest/rollouts")).add(9, [row])
    Path("run/hacked/rollouts/step-000003.jsonl.gz").write_text("torn")
    assert main(["report", "run"]) == 0

    page = opened(browser, "run/report.html", PHONE)

    group = page.locator("#rollouts .group").first
    assert group.locator(".prompt").inner_text() == HOSTILE and group.locator(".reply").inner_text().endswith(HOSTILE)
    assert group.locator(".call").inner_text() == f"add({json.dumps({'terms': HOSTILE})})"
    assert group.locator("summary").all_inner_texts() == [f"{word} {HOSTILE} (weight -2)" for word in ("yes", "unread")]
    assert "a call failed: bad arguments" in group.inner_text() and page.title() == "run"
    assert "The episodes of hacked are not shown" in page.inner_text("body")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_notebook_shows_the_report_in_a_frame(trained, browser):
    Path("notebook.html").write_text('<meta charset="utf-8">' + trl_tldr.Run.open(trained[0])._repr_html_())

    frame = opened(browser, "notebook.html").frame_locator("iframe")
    frame.get_by_role("link", name="What training rewarded").click()

    assert frame.locator(".verdict").count() == 2 and frame.locator("#rollouts .group").count() == 5


@pytest.mark.long
def test_a_run_in_progress_has_a_report_of_its_episodes_so_far(trained):
    recipe = trl_tldr.Run.open(trained[0])._folder.recipe() | {"output_dir": "run", "rewards": [keywords]}
    pages = []

    def look(line):
        if line["step"] == 3 and "objective/scores" in line:
            assert main(["report", "run"]) == 0
            pages.append((Path("run/report.html").read_text(), trl_tldr.Run.open("run")._repr_html_()))

    overrides = {"stages": ["hacked"], "hacked.max_steps": 4, "hacked.save_steps": 2, "hacked.logging_steps": 1}
    trl_tldr.run(recipe, overrides, callbacks=[look])

    [(page, cell)] = pages
    assert "Still running, or stopped: hacked" in page and "all 192 episodes" in page and 'alt="hacked score"' in page
    assert "has not finished hacked" in cell and "Still running" not in Path("run/report.html").read_text()
