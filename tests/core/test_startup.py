import subprocess
import sys

import pytest

PROGRAM = """
import gc, sys
from drillyard.core.startup import importing, own_process
{}
with importing():
    import decimal
    assert not gc.isenabled()
assert gc.isenabled()
print(gc.get_freeze_count() > 1000)
"""


@pytest.mark.parametrize(
    ("before", "freezes"), [("own_process()", True), ("", False), ("own_process(); sys.modules['torch'] = sys", False)]
)
def test_only_drillyards_own_process_freezes_its_heap_and_only_before_any_model(before, freezes):
    assert subprocess.check_output([sys.executable, "-c", PROGRAM.format(before)], text=True) == f"{freezes}\n"
