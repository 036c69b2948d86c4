import html
import math
from contextlib import ExitStack
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from drillyard.storage.records.transcripts import Exchange
from tests.release.report.invented import episode, ordinary_episodes, page_of
from tests.support.browser import browser, every_width, visit  # noqa: F401

pytestmark = pytest.mark.slow

MARKUP = '</pre></script><script>window.ran = 1</script><img src="x" onerror="window.ran = 1"><!--'


def small_run():
    episodes = []
    for scenario, ours, champions in (("kept", 1.0, 1.0), ("lost", 0.5, 1.0), ("hard", 0.25, 0.0)):
        rival = episode(scenario, f"champion on {scenario}", champions, policy="champion")
        candidate = episode(scenario, f"candidate on {scenario}", ours, policy="merged", rival=rival)
        episodes += [rival, candidate, episode(scenario, f"expert on {scenario}", 1.0, policy="expert")]
    for step, totals in ((2, (0.5, 1.0, 0.0)), (10, (1.0, 1.0))):
        episodes += [episode("drill", f"Rollout {step}.{n}", total, step=step) for n, total in enumerate(totals)]
    return episodes


@pytest.fixture
def show(browser, tmp_path):  # noqa: F811
    """Opens a report. No page may ask for an address, or log an error."""
    tabs = []

    def open_page(content, **options):
        (path := tmp_path / "report.html").write_bytes(content)
        tabs.append(stack.enter_context(visit(browser, path.as_uri(), **options)))
        tabs[-1].page.wait_for_selector("#browser")
        return tabs[-1].page

    with ExitStack() as stack:
        yield open_page
    assert not [message for tab in tabs for message in tab.blocked + tab.errors]


def listed(page):
    return page.locator("#list .preview").all_text_contents()


def columns(page):
    """The heading and the answer of each column of the episode that is open."""
    expect((shown := page.locator("#list [open] .column")).first).to_be_visible()
    return [
        (column.locator("h4").text_content().split(), column.locator(".answer").text_content())
        for column in shown.all()
    ]


def test_each_filter_chooses_its_episodes(show):
    page = show(page_of(small_run()))
    kept, lost, hard = (f"candidate on {name}" for name in ("kept", "lost", "hard"))
    assert listed(page) == [hard, lost, kept]
    page.get_by_label("Order").select_option("best first")
    assert listed(page) == [kept, lost, hard]
    page.get_by_label("Only failed").check()
    assert listed(page) == [lost, hard]
    page.get_by_label("Only regressed").check()
    assert listed(page) == [lost]
    page.get_by_label("Only regressed").uncheck()
    page.get_by_label("Policy").select_option("champion")
    assert listed(page) == ["champion on hard"]
    page.get_by_label("Set").select_option("train")
    assert listed(page) == ["Rollout 2.0", "Rollout 2.2"]
    page.get_by_label("Step", exact=True).select_option("10")
    expect(page.get_by_text("No episode passes these filters.")).to_be_visible()
    page.get_by_text("Clear filters").click()
    assert len(listed(page)) == 14
    expect(page.get_by_label("Order")).to_have_value("worst")
    page.get_by_label("Order").select_option("as played")
    page.get_by_label("Text").fill("rOLLOUT 2.")
    assert listed(page) == ["Rollout 2.0", "Rollout 2.1", "Rollout 2.2"]


def test_one_click_shows_a_failed_episode_beside_its_rival_and_the_expert(show):
    page = show(page_of(small_run()), viewport={"width": 375, "height": 700}, color_scheme="dark")
    page.get_by_text("See a failed episode").click()
    expect(page.locator("#list .answer").first).to_be_in_viewport()
    assert columns(page) == [
        (["merged", "0.250"], "candidate on hard"),
        (["champion", "rival", "0.000"], "champion on hard"),
        (["expert", "1.000"], "expert on hard"),
    ]
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_the_keyboard_opens_a_rollout_beside_the_best_and_the_worst_of_its_group(show):
    page = show(page_of([played for played in small_run() if played.step]))
    # The first button leads to the worst rollout, and the second-worst follows it.
    for key in ("Tab", "Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    assert columns(page) == [
        (["model", "0.500"], "Rollout 2.0"),
        (["model", "best", "of", "3", "1.000"], "Rollout 2.1"),
        (["model", "worst", "of", "3", "0.000"], "Rollout 2.2"),
    ]
    assert len({column.bounding_box()["y"] for column in page.locator("#list .column").all()}) == 1


@every_width
def test_an_episode_and_a_filter_have_an_address_and_back_leads_to_the_verdict(show, viewport):
    page = show(page_of(small_run()), viewport=viewport)
    page.get_by_label("Only failed").check()
    filtered = page.url
    page.locator("#list summary").nth(1).click()
    sent, shown = page.url, columns(page)
    assert shown[0][1] == "candidate on lost"

    elsewhere = page.context.new_page()
    elsewhere.goto(sent)
    assert columns(elsewhere) == shown
    expect(elsewhere.locator("#list [open] .answer").first).to_be_in_viewport()
    elsewhere.goto(filtered)
    expect(elsewhere.locator("#list [open]")).to_have_count(0)
    assert listed(elsewhere) == ["candidate on hard", "candidate on lost"]

    page.go_back()
    expect(page.locator("#list [open]")).to_have_count(0)
    page.go_back()
    expect(page.get_by_label("Only failed")).not_to_be_checked()
    expect(page.locator("#verdict")).to_be_in_viewport()
    page.go_forward()
    expect(page.get_by_label("Only failed")).to_be_checked()


@every_width
def test_white_space_is_named_and_invalid_episodes_have_a_tag_and_a_filter(show, viewport):
    blank = Exchange("agent", "Say it.", "\n" * 48, valid=False, note="the answer is empty", reasoning="Hm, well.")
    blank = replace(blank, history="user: Hello.", reward=-1.0, credit=-0.25)
    page = show(page_of([*small_run(), episode("mute", "", 0.0, policy="merged", turns=(blank,))]), viewport=viewport)
    page.get_by_label("Only invalid").check()
    [row] = page.locator("#list summary").all()
    assert row.locator(".tag").all_text_contents() == ["invalid", "failed"]
    assert row.locator(".asked").text_content() == "Say it."
    row.click()
    assert page.locator("#list .label").all_text_contents() == ["Earlier", "Prompt", "Thought", "Answer"]
    assert page.inner_text("#list .turn") == "reward -1 · credit -0.25"
    assert page.inner_text("#list .answer") == "[only white space: 48 characters]"
    assert page.locator("#list .answer").bounding_box()["height"] < 60
    expect(page.locator("#list").get_by_text("Invalid: the answer is empty")).to_be_visible()


@every_width
def test_a_pasted_id_finds_its_episodes_in_any_set_and_a_greyed_menu_says_why(show, viewport):
    page = show(page_of([*small_run(), episode("room 7", "Knock.", 0.0, step=2)]), viewport=viewport)
    assert page.locator("#step:disabled option").all_text_contents() == ["only in training"]
    page.get_by_label("Text").fill(" lost ")
    assert sorted(listed(page)) == ["candidate on lost", "champion on lost", "expert on lost"]
    page.get_by_label("Set").select_option("heldout")
    page.get_by_label("Text").fill("room 7 ")
    assert listed(page) == ["Knock."]


@every_width
def test_a_curve_has_axes_says_which_way_it_went_and_leads_to_its_steps_rollouts(show, viewport):
    steps = [{"step": step, "reward": reward} for step, reward in ((2, -0.086), (6, -0.09), (10, -0.105))]
    page = show(page_of(small_run(), steps=steps), viewport=viewport)
    assert page.inner_text("figcaption") == "return from -0.086 to -0.105"
    assert page.locator(".up").all_text_contents() == ["-0.105", "-0.1", "-0.095", "-0.09", "-0.085"]
    assert page.locator(".across").all_text_contents() == ["2", "4", "6", "8", "10"]
    plot = page.locator(".plot")
    plot.click(position={"x": plot.bounding_box()["width"] - 5, "y": 20})
    assert listed(page) == ["Rollout 10.0", "Rollout 10.1"]
    expect(page.locator("#list summary").first).to_be_in_viewport()


def test_markup_stays_text_and_odd_data_does_no_harm(show):
    turn = Exchange(MARKUP, MARKUP, MARKUP, valid=False, reasoning=MARKUP, note=MARKUP, system=MARKUP, results=[MARKUP])
    marked = episode(MARKUP, "", -1.0, policy="merged", set=MARKUP, turns=(turn,), parts={MARKUP: math.nan, "x": None})
    odd = replace(marked, scenario="odd", total=math.nan, turns=(Exchange("agent", "", "a\x00\x1b\ud800😀", True),))
    page = show(page_of([odd, marked, replace(marked, scenario="silent", total=math.inf, turns=())]))
    for row in page.locator("#list summary").all():
        row.click()
    expect(page.locator("#list .column")).to_have_count(3)
    assert page.locator("#list :is(.thought, .answer)").all_text_contents() == [MARKUP, MARKUP, "a␀␛\ufffd😀"]
    assert page.locator("#list summary .return").all_text_contents() == ["-1.000", "unscored", "unscored"]
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_a_frame_that_forbids_scripts_shows_the_worst_episodes_and_one_that_allows_them_shows_all(browser, tmp_path):  # noqa: F811
    report = html.escape(page_of([*small_run(), episode("worst", MARKUP, -5.0, policy="merged")]).decode())
    frames = "".join(f'<iframe sandbox="{allowed}" srcdoc="{report}"></iframe>' for allowed in ("", "allow-scripts"))
    (path := tmp_path / "viewer.html").write_text(f'<meta charset="utf-8">{frames}', encoding="utf-8")
    with visit(browser, path.as_uri()) as tab:
        static, scripted = (frame.content_frame for frame in tab.page.locator("iframe").all())
        expect(static.locator(".answer").first).to_be_visible()
        assert static.locator(".column:first-child .answer").all_text_contents() == [
            MARKUP,
            "candidate on hard",
            "candidate on lost",
        ]
        expect(static.locator("#browser")).to_be_hidden()
        expect(scripted.locator("#count")).to_have_text("4 of 15 episodes")
        assert not tab.blocked


def test_ten_thousand_episodes_are_all_there_uncut_in_under_five_megabytes(show):
    episodes = ordinary_episodes(6000, 4000)
    content = page_of(episodes)
    assert len(content) < 5_000_000
    page = show(content)
    page.get_by_text("Clear filters").click()
    first = listed(page)
    page.get_by_role("button", name="Next").click()
    assert page.inner_text("#page") == "Page 2 of 500"
    assert len({*first, *listed(page)}) == 40
    assert page.locator("#gaps").count() == 0
    page.get_by_label("Text").fill(episodes[-1].turns[0].answer)
    assert page.inner_text("#count") == "1 of 10,000 episodes"
