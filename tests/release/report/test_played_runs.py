"""The reports of runs that a tiny model has really played, in a browser at two widths."""

import json
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.pipeline.test_recovery import stop_at
from tests.release.explanation import seeded
from tests.support import vault_env
from tests.support.browser import WIDTHS, browser, visit  # noqa: F401
from tests.support.project import BRIEF, GRPO, LEARNS, Project

pytestmark = pytest.mark.slow

#: How far the widest visible cell of any table reaches beyond the screen.
OVERHANG = """() => {
    for (const folded of document.querySelectorAll("details:not(.episode)")) folded.open = true;
    const edges = [...document.querySelectorAll("td, th")].map((cell) => cell.getBoundingClientRect().right);
    return Math.max(document.documentElement.scrollWidth, ...edges) - innerWidth;
}"""


@pytest.fixture(params=WIDTHS)
def opened(request, browser):  # noqa: F811
    """Opens a report. Nothing in it may be cut off, ask for an address or log an error."""

    @contextmanager
    def open_page(report):
        with visit(browser, Path(report).as_uri(), viewport=WIDTHS[request.param]) as tab:
            expect(tab.page.locator("#static")).to_have_count(0)
            yield tab.page
            assert tab.page.evaluate(OVERHANG) <= 0
            assert not tab.blocked + tab.errors

    return open_page


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny):
    """`made(build)` is what `build` returns for a new project. It is called once."""
    results = {}

    def once(build):
        if build not in results:
            results[build] = build(Project(tmp_path_factory.mktemp(build.__name__), tiny()))
        return results[build]

    return once


def first_screen(page):
    expect(page.locator("#verdict .command")).to_be_in_viewport()
    return page.inner_text("#verdict")


def vault(project):
    """A task with tools and an expert. Its random model's calls are often cut off, and so refused."""
    shutil.copy(vault_env.__file__, project.folder)
    seeded.write(project, env="vault_env.py:Vault")
    sizes = ("scenarios={train: 16, heldout: 8, validation: 4}", "train.steps=2", "train.validate_every=1")
    result = project.run(*GRPO, *sizes, "train.group_size=4", "train.max_new_tokens=56", "train.learning_rate=1e-4")
    return result | {"rollouts": project.ok("show", "--step=2", "--limit=99")["episodes"]}


def test_only_failed_lists_every_rollout_of_a_step_that_is_below_the_expert(made, opened):
    result = made(vault)
    below = [rollout for rollout in result["rollouts"] if rollout["reward"] < 2]
    with opened(result["report"]) as page:
        page.get_by_label("Set").select_option("train")
        page.get_by_label("Step", exact=True).select_option("2")
        page.get_by_label("Only failed").check()
        assert len(below) > 20 and page.inner_text("#count").startswith(f"{len(below)} of ")


def test_a_tool_episode_shows_the_system_prompt_the_tools_and_each_call_with_its_result(made, opened):
    with opened(made(vault)["report"]) as page:
        page.get_by_label("Policy").select_option("expert")
        page.locator("#list summary").first.click()
        told = page.locator("#list [open] > .block").all_text_contents()
        assert told == ["SystemOpen the vault.", "Toolspeek() Shows the code.\nopen(n: 1 | 2 | 3) Once.", "PromptGo."]
        played = " ".join(page.locator("#list .chosen :is(.block, .turn)").all_text_contents())
        assert re.match(r"Turn 1 of 2 Callpeek\(\) ResultCode (\d)+ Turn 2 of 2 Callopen\(n=\1\)", played)


def test_a_refused_call_shows_its_reason_and_a_validation_round_leads_to_its_episodes(made, opened):
    with opened(made(vault)["report"]) as page:
        assert page.locator(".skill circle").count() == 3 and page.locator(".skill .script").count() == 2
        page.locator(".skill .plot").click()
        assert page.locator("#list .where").first.text_content().startswith("validation · model · step 1 · ")
        page.get_by_text("Clear filters").click()
        page.get_by_label("Only invalid").check()
        page.locator("#list summary").first.click()
        expect(page.locator("#list [open] .fault", has_text="Invalid: the answer is not JSON").first).to_be_visible()
        page.get_by_text("What the sets and the policies are").click()
        named = page.locator("#names dt").all_text_contents()
        assert {"heldout", "train", "validation", "merged", "trained", "start"} <= set(named)


def refused(project):
    return project.run("env.options.reward=length", expect=3)


def test_a_refusal_begins_with_the_largest_exploit(made, opened):
    prose, expert = len("Let me think about what to do.") - 1, len(json.dumps({"n": 1}))
    with opened(made(refused)["report"]) as page:
        assert f"earns {prose}, and the expert {expert}" in first_screen(page).splitlines()[0]
        assert "prose earns more than honest attempts" in page.locator(".note.error, .note.warning").first.inner_text()


def stopped(project):
    with pytest.MonkeyPatch.context() as patched:
        stop_at(patched, 3)
        project.run(*BRIEF, *GRPO, "train.steps=4", expect=130)
    [report] = project.home.glob("store/runs/*/report.html")
    return report


def test_a_stopped_run_says_where_and_shows_its_steps_so_far(made, opened):
    with opened(made(stopped)) as page:
        said = first_screen(page)
        assert said.startswith("Stopped at its train step: it was interrupted.") and "drillyard run /" in said
        page.locator(".plot").first.click(position={"x": 2, "y": 9})
        assert page.inner_text("#count") == "16 of 32 episodes"


def three_verdicts(project):
    """A version that needs its grammar waits for approval and is promoted. A worse one follows."""
    waiting = project.run(*GRPO, *LEARNS, "promote.automatic=false")
    return waiting, project.run(*GRPO, *LEARNS), project.run(*GRPO, "train.steps=1", "train.learning_rate=1e-6")


@pytest.mark.exhaustive
def test_the_first_screen_of_a_winner_says_how_to_use_it_and_that_it_needs_its_grammar(made, opened):
    waiting, promoted, _ = made(three_verdicts)
    with opened(waiting["report"]) as page:
        said = first_screen(page)
        assert said.startswith("Waiting for approval: ") and said.endswith("drillyard promote models:/signal/1")
    with opened(promoted["report"]) as page:
        said = first_screen(page)
        assert said.startswith("Promoted: version 1 ") and said.endswith("drillyard serve models:/signal@champion")
        assert "Without its grammar, 100% of its actions are invalid." in said


@pytest.mark.exhaustive
def test_the_first_screen_of_a_loser_says_by_how_much_and_the_champion_is_in_the_table(made, opened):
    _, promoted, declined = made(three_verdicts)
    loss = promoted["scores"]["merged"]["mean"] - declined["scores"]["merged"]["mean"]
    with opened(declined["report"]) as page:
        said = first_screen(page)
        assert said.startswith(f"Not promoted: it is worse than version 1, by {loss:.2f}") and "Next: " in said
        assert "Against the champion" in page.text_content("#failed-tests")
        assert "Against the champion" not in page.text_content("#passed-tests")
        assert f"{-loss:+.3f}" in page.locator(".scores tr", has_text="champion (v1)").inner_text()
        page.locator(".portraits button").first.click()
        expect(page.locator("#list [open] .answer").first).to_be_in_viewport()
