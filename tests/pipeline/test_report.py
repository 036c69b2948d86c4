from html.parser import HTMLParser
from pathlib import Path

import pytest

from drillyard.engine.chat import Chat
from drillyard.envs.task import Answer

pytestmark = pytest.mark.slow

MARKUP = '</pre><script>alert(1)</script><img src="x">'


class Document(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_report_is_one_page_in_which_a_completion_stays_text(project, monkeypatch):
    monkeypatch.setattr(Chat, "answer", lambda chat, turn, row: Answer(MARKUP, row, reasoning="=1+1"))
    result = project.run("scenarios.heldout=8")
    page = Document(result["report"])
    assert not page.tags & {"img", "link"}
    assert not page.attributes & {"src", "href"}
    for expected in (
        MARKUP,
        "=1+1",
        "Not promoted: 8 held-out scenarios are too few",
        "part: answer",
        result["steps"]["train"]["digest"],
    ):
        assert expected in page.text
    assert f"{result['scores']['blind']['mean']:+.3f} [{result['scores']['blind']['low']:+.3f}" in page.text
    assert [file.path for file in project.mlflow.list_artifacts(result["run_id"], "report")] == ["report/report.html"]


def test_a_refused_run_has_a_report_with_its_findings(project):
    text = Document(project.run("env.options.reward=valid", expect=3)["report"]).text
    assert "Refused by the reward check: " in text
    assert "Error: " in text
    assert "Held-out scenarios" not in text
