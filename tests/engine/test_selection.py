"""What becomes of a model whose probe of the tree fails."""

from unittest import mock

import numpy as np
import pytest
import torch

from drillyard.core.errors import DrillyardError
from drillyard.engine import selection
from drillyard.engine.tree import attention
from drillyard.engine.tree.attention import TreeLayout
from tests.support.engines import learner


def test_a_sharp_model_in_bfloat16_keeps_the_tree_unless_its_tokens_see_their_siblings(tiny, capsys, monkeypatch):
    folder = tiny(initializer_range=0.5, hidden_size=64, num_hidden_layers=3)
    with mock.patch.object(selection, "_is_rounding", wraps=selection._is_rounding) as judged:
        learner(folder, precision="bfloat16")
    # The error's size depends on the processor, so the usual tolerance is put below it.
    monkeypatch.setitem(selection._MEAN_LOGPROB_TOLERANCE, torch.bfloat16, judged.call_args.args[0] / 2)
    assert learner(folder, precision="bfloat16").engine.name == "tree"

    def all_before(segments, visibility=attention.visibility):
        keys, behind = visibility(segments)
        return keys, np.arange(len(behind))[:, None] - np.arange(len(keys))

    with mock.patch.object(attention, "visibility", all_before):
        assert learner(folder, precision="bfloat16").engine.name == "plain"
    assert "off by" in capsys.readouterr().err


def test_an_error_of_that_size_is_refused_in_a_model_that_rounding_hardly_moves(tiny):
    plain = learner(tiny(), precision="bfloat16", engine="plain").engine
    with torch.no_grad():
        assert not selection._is_rounding(0.2, plain, plain.score(selection._PROBE).logprobs_rt)


def test_the_fallback_gives_the_errors_text(tiny, capsys):
    with mock.patch.object(TreeLayout, "attend", side_effect=TypeError("got an unexpected\nkeyword argument 'sinks'")):
        assert learner(tiny()).engine.name == "plain"
    assert "TypeError: got an unexpected keyword argument 'sinks'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (torch.OutOfMemoryError("Tried to allocate 20.00 MiB"), "Memory ran out.*20.00 MiB"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "Memory ran out"),
        (torch.AcceleratorError("an illegal memory access was encountered"), "The GPU failed.*illegal memory access"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"), "The GPU failed.*EXECUTION_FAILED"),
    ],
)
def test_a_fault_of_the_machine_stops_the_run_instead_of_slowing_it(tiny, failure, message):
    with mock.patch.object(TreeLayout, "attend", side_effect=failure), pytest.raises(DrillyardError, match=message):
        learner(tiny())
