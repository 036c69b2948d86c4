"""A fresh adapter's first factors are whitened on the task's own turns."""

import pytest
import torch

from drillyard.train.whitening import DAMPING, Moments, whiten
from tests.support.toy_worlds import Parcel, Toy
from tests.train.rig import fresh_learner, task_of, trainable


def moments_of(inputs, directions):
    moments = Moments(torch.linalg.qr(torch.randn(inputs.shape[1], directions)).Q)
    for part in inputs.chunk(3):
        moments.add(part)
    return moments


def lopsided(width):
    """Inputs whose energy falls steeply from one direction to the next."""
    rotation = torch.linalg.qr(torch.randn(width, width)).Q
    return torch.randn(2000, width) * 0.7 ** torch.arange(width) @ rotation


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("directions", [24, 48])
def test_the_sketch_gives_the_inverse_root_of_the_damped_moments(seed, directions):
    torch.manual_seed(seed)
    inputs = lopsided(48)
    energies, vectors = torch.linalg.eigh((inputs.T @ inputs).double())
    exact = (vectors * (energies / energies.mean() + DAMPING).rsqrt() @ vectors.T).float()
    exact *= inputs.norm() / (inputs @ exact).norm()
    found = moments_of(inputs, directions).whitened(torch.eye(48))
    torch.testing.assert_close(found, exact, atol=0.02 * exact.max(), rtol=0)


@pytest.mark.parametrize("value", [0.0, torch.inf, torch.nan])
def test_inputs_without_a_finite_energy_leave_the_factor_alone(value):
    factor = torch.randn(2, 8)
    assert moments_of(torch.full((6, 8), value), 8).whitened(factor).equal(factor)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tree", "plain"])
def test_it_changes_every_first_factor_and_no_output(tiny, engine):
    learner = fresh_learner(tiny(), compute={"device": "cpu", "precision": "float32", "engine": engine})
    probe = [learner.chat.probe("Parcel 7")]
    before, logprobs = trainable(learner), learner.engine.token_logprobs(probe)
    whiten(learner, [task_of(Toy(Parcel))])
    after = trainable(learner)
    assert {name for name in before if not before[name].equal(after[name])} == {
        name for name in before if "lora_A" in name
    }
    assert learner.engine.token_logprobs(probe) == logprobs


@pytest.mark.slow
def test_an_adapter_that_has_learnt_is_left_alone(tiny):
    learner = fresh_learner(tiny())
    learner.trained_parameters()[-1].data += 0.01
    before = trainable(learner)
    whiten(learner, [task_of(Toy(Parcel))])
    torch.testing.assert_close(trainable(learner), before, rtol=0, atol=0)
