import pytest

from drillyard.cluster.webhook import Event, notify
from tests.support.stand_in import serving

EVENT = Event(event="promoted", name="signal", step="promote", reasons=[], kubeflow_run_id="job", run_id="run")


@pytest.mark.parametrize(
    ("statuses", "heard"), [([204], True), ([503, None, 200], True), ([500] * 3, False), ([302] * 3, False)]
)
def test_a_webhook_is_tried_three_times_and_never_fails_the_run(monkeypatch, capsys, statuses, heard):
    monkeypatch.setattr("drillyard.cluster.webhook.PAUSES_SECONDS", (0, 0, 0))
    left = list(statuses)

    def respond(request, body):
        status = left.pop(0)
        return status and (status, {"Location": "/elsewhere"}, b"")

    with serving(respond) as url:
        monkeypatch.setenv("DRILLYARD_WEBHOOK_URL", f"{url}/hunter2")
        assert (notify(EVENT), left) == (heard, [])
    said = capsys.readouterr().err
    assert ("did not take the event" in said, "hunter2" in said) == (not heard, False)
