"""What only a GPU would show, with CUDA's answers made up."""

import json
from contextlib import ExitStack
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import peft.utils.save_and_load
import pytest
import torch

from drillyard.core.errors import InputError
from drillyard.core.recipe import load_recipe
from drillyard.core.recipe.training import ComputeSettings
from drillyard.engine.models import reward_model
from drillyard.engine.models.adapters import attach_own_adapter
from drillyard.engine.models.hardware import Hardware, choose_hardware
from drillyard.engine.models.loading import load_model
from drillyard.engine.models.pretrained import load_pretrained
from drillyard.engine.vllm import launching, server
from drillyard.pipeline.policies import find_player
from drillyard.pipeline.scenarios import all_scenarios
from drillyard.pipeline.train import Training
from drillyard.train import distributed, training
from drillyard.train.optimiser import Optimiser
from drillyard.train.sharding import Shards
from drillyard.train.weight_sync import start_sampler
from tests.support.judge import SUMS
from tests.support.tasks import write_task
from tests.train.rig import fresh_learner, settings, trainable

GIB = 2**30
GPU = Hardware("cuda", torch.bfloat16)


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (9, 0))


@pytest.mark.parametrize("rank", [0, 1])
def test_each_process_frees_its_gpu_and_the_fullest_of_the_team_sizes_vllm(tiny, two_gpus, monkeypatch, rank):
    learner = fresh_learner(tiny())
    learner.hardware = GPU
    free, sent = [10 * GIB], []

    def gather(values):
        sent.extend(values)
        # The other GPU of the team has less to spare. The second team's have still less.
        return [values[0], 0.25, 0.1, 0.1] if isinstance(values[0], float) else values * 4

    monkeypatch.setattr("torch.cuda.empty_cache", lambda: free.append(42 * GIB))
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (free[-1], 80 * GIB))
    for name, function in {"gather": gather, "rank": lambda: rank, "local_size": lambda: 4}.items():
        monkeypatch.setattr(distributed, name, function)
    monkeypatch.setattr(launching, "VllmServer", started := mock.Mock(return_value=None))
    start_sampler(learner, settings(vllm={"tensor_parallel_size": 2}), "grpo", ExitStack())
    assert [value for value in sent if isinstance(value, float)] == [pytest.approx(0.5, abs=1e-4)]
    assert [call.args[1] for call in started.mock_calls] == ([0.25] if rank == 0 else [])


def test_vllm_is_refused_an_adapter_in_float32_on_a_gpu(tmp_path, two_gpus, monkeypatch, capsys):
    monkeypatch.setattr(server, "find_vllm", lambda: "/bin/false")
    asked, unasked = (
        load_recipe("logiflow", [f"compute.sampler={name}", "train.max_new_tokens=128"]) for name in ("vllm", "auto")
    )
    launch = launching.launch_for(asked, Hardware("cuda", torch.float32), tmp_path, 16)
    with pytest.raises(InputError, match="adapters only in 16 bits"):
        launching.start_server(asked, launch, 0.5)
    assert launching.start_server(unasked, launch, 0.5) is None
    assert "Starting vLLM" not in capsys.readouterr().err


@pytest.mark.parametrize(("major", "nvcc", "replaced"), [(10, None, True), (10, "nvcc", False), (9, None, False)])
def test_vllm_is_kept_from_flashinfer_where_that_could_not_compile(tmp_path, two_gpus, major, nvcc, replaced):
    with mock.patch("torch.cuda.get_device_capability", lambda: (major, 0)), mock.patch("shutil.which", lambda _: nvcc):
        launch = launching.launch_for(load_recipe("logiflow"), GPU, tmp_path, 16)
    assert ("--attention-backend=TRITON_ATTN" in server._options(launch, 0.5)) == replaced


def test_an_adapter_is_read_without_touching_the_first_gpu(tiny, tmp_path, monkeypatch):
    fresh_learner(tiny()).save(tmp_path)
    # PEFT's default where there is a GPU. Without one, reading to it raises.
    for module in (peft.peft_model, peft.utils.save_and_load):
        monkeypatch.setattr(module, "infer_device", lambda: "cuda")
    reading = mock.Mock(wraps=peft.utils.save_and_load.safe_load_file)
    monkeypatch.setattr(peft.utils.save_and_load, "safe_load_file", reading)
    monkeypatch.setattr("drillyard.engine.models.loading._load_folder", lambda base, *_: load_pretrained(base).model)
    load_model(tiny(), GPU, tmp_path)
    attach_own_adapter(load_pretrained(tiny()).model, tmp_path)
    assert [call.kwargs["device"] for call in reading.mock_calls] == ["cpu"] * 3


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    from drillyard.cluster.doctor import _check_device

    complaint = "The NVIDIA driver on your system is too old (found version 12040)."
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.init", mock.Mock(side_effect=RuntimeError(complaint)))
    monkeypatch.setattr("shutil.which", lambda name: name)
    with pytest.raises(InputError, match=r"CUDA 13\.0 cannot start: .* too old \(found version 12040\)\. Fix"):
        choose_hardware(ComputeSettings(device="cuda"))
    severity, message = _check_device(SimpleNamespace(compute=ComputeSettings()))
    assert severity == "warning" and complaint in message


def test_the_groups_of_a_sharded_model_wait_for_an_hour(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=timedelta(minutes=10))
    try:
        groups = Shards(Hardware("cpu", torch.float32))._mesh.get_all_groups()
        timeouts = [group._get_backend(torch.device("cpu")).options._timeout for group in groups]
    finally:
        torch.distributed.destroy_process_group()
    assert timeouts == [timedelta(hours=1)] * 2


def test_a_step_that_overflows_in_float16_changes_nothing_and_logs_json(tiny):
    learner = fresh_learner(tiny())
    before = trainable(learner)
    optimiser = Optimiser(learner, torch.optim.SGD(learner.trained_parameters(), 0.5), None, 1.0, scales=True)
    optimiser.zero_gradients()
    optimiser.backward(1e36 * learner.trained_parameters()[0].sum())
    assert json.dumps(optimiser.step(), allow_nan=False) == '{"learning_rate": 0.5}'
    torch.testing.assert_close(trainable(learner), before)


def test_a_reward_model_loads_before_the_model_that_trains_or_plays(project, tiny, monkeypatch):
    loaded = []

    def noting(name, load):
        return lambda *args, **kwargs: loaded.append(name) or load(*args, **kwargs)

    monkeypatch.setattr(reward_model, "load_reward_model", noting("reward", lambda *_: lambda _, text: len(str(text))))
    monkeypatch.setattr(training, "Learner", noting("learner", training.Learner))
    monkeypatch.setattr(launching, "playing_with_vllm", noting("player", launching.playing_with_vllm))
    env = {"id": "dataset", "options": {"path": "rows.csv", "reward": {"model": str(tiny())}}}
    train = {"method": "grpo", "steps": 1, "scenarios_per_step": 1, "max_new_tokens": 2, "validate_every": 0}
    sizes = {"scenarios": {"train": 4, "heldout": 2}, "model": {"base": str(tiny())}}
    write_task(project.folder, env, {"rows.csv": SUMS}, train=train, **sizes)
    context = project.context()  # As in a pod, this process has not run the check.
    Training(context, all_scenarios(context)).run(project.folder)
    find_player(project.context(), "base").policy(False)
    assert loaded == ["reward", "learner", "reward", "player"]
