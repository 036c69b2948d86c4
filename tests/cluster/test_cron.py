from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drillyard.cluster.cron import kubeflow_cron


@pytest.mark.parametrize(
    ("cron", "expected"),
    [
        ("0 2 * * *", "0 0 2 * * *"),
        (" */15\t0-6/2  1,15 JAN-mar * ", "0 */15 0-6/2 1,15 jan-mar *"),
        ("0 2 * * 7", "0 0 2 * * 0"),
        ("0 2 * * 5-7", "0 0 2 * * 0,5,6"),
        ("0 2 * * FRI-SUN", "0 0 2 * * 0,5,6"),
        ("0 2 * * sun-tue", "0 0 2 * * 0,1,2"),
        ("0 2 1 * */2", "0 0 2 1 * */2"),
        ("0 2 29 2 *", "0 0 2 29 2 *"),
        ("0 2 30 2 mon", "0 0 2 30 2 1"),
        ("@weekly", "0 0 0 * * 0"),
    ],
)
def test_seconds_go_first_and_sunday_is_zero(cron, expected):
    assert kubeflow_cron(cron) == expected


@pytest.mark.parametrize(
    ("cron", "message"),
    [
        ("0 2 * *", "five fields"),
        ("0 0 2 * * *", "five fields"),
        ("@reboot", "five fields"),
        ("60 2 * * *", "its minute is '60'"),
        ("0 24 * * *", "its hour is '24'"),
        ("0 22-2 * * *", "its hour is '22-2'"),
        ("*/0 * * * *", "its minute"),
        ("0 2 0 * *", "its day of the month"),
        ("0 2 * * 1,", "its day of the week"),
        ("0 2 30 feb *", "would never run"),
    ],
)
def test_what_cannot_fire_is_refused(cron, message):
    with pytest.raises(ValueError, match=message):
        kubeflow_cron(cron)


@given(
    st.lists(
        st.sampled_from(["*", "0", "7", "1-7", "*/3", "2/2", "sun", "1,5", "31", "2", "-", "²"]), min_size=5, max_size=5
    )
)
def test_an_accepted_schedule_translates_to_itself(fields):
    translated = None
    with suppress(ValueError):
        translated = kubeflow_cron(" ".join(fields))
    if translated:
        assert "7" not in translated.split()[5]
        assert kubeflow_cron(translated.removeprefix("0 ")) == translated
