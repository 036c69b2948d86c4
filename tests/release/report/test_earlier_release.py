import pytest

from drillyard.pipeline.report import render_report
from drillyard.pipeline.run import Run
from drillyard.release.explanation.sample import read_sample
from tests.stored.test_format_1 import SECOND, stored  # noqa: F401

pytestmark = pytest.mark.slow


def test_a_run_of_the_first_release_has_a_report_with_the_few_episodes_that_it_kept(stored):  # noqa: F811
    workspace = stored.workspace
    run = Run.open(workspace, workspace.registry.resolve(SECOND).run_id)
    assert {"heldout", "train"} <= {episode.set for episode in read_sample(workspace.store, run.id, [1]).episodes}
    text = render_report(run).decode()
    assert "Promoted: version 2 beats " in text
    assert text.count('<details class="episode"') == 3
