"""Choosing between the built-in engine and vLLM, and starting vLLM as a recipe asks."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from drillyard.core.errors import InputError
from drillyard.core.progress import say
from drillyard.core.recipe.training import VllmSettings
from drillyard.engine.chat import Chat
from drillyard.engine.models.files import ADAPTER_CONFIG, read_settings
from drillyard.engine.models.hardware import Hardware, count_processes, release_memory
from drillyard.engine.sampler import SamplingSettings
from drillyard.engine.vllm.client import VllmError
from drillyard.engine.vllm.sampler import VllmSampler
from drillyard.engine.vllm.server import Launch, VllmServer, find_vllm, idle_servers

#: From this many tokens an answer, vLLM's cheaper decoding outweighs its start and the tokens
#: that a grammar forces.
LONG_ANSWER = 64
#: Left free on the GPU beside vLLM, for its own context and for the libraries of this process.
HEADROOM_BYTES = 2 * 1024**3
MOST_MEMORY_SHARE = 0.9
#: Servers that stay asleep from one player to the next. Each keeps its weights on the host.
MOST_IDLE = 2


def asks_for_vllm(settings: SamplingSettings) -> bool:
    return settings.train.vllm is not None or settings.compute.sampler == "vllm"


def suits_vllm(settings: SamplingSettings, *, four_bit: bool) -> bool:
    """Whether vLLM is the better sampler on a GPU."""
    compute = settings.compute
    # It has no 4-bit weights, and would sample another model.
    if compute.sampler != "auto" or compute.precision == "float32" or four_bit:
        return False
    answer_tokens = settings.train.max_new_tokens + settings.decoding.reasoning_tokens
    return answer_tokens >= LONG_ANSWER or compute.shard


def uses_own_vllm(
    settings: SamplingSettings, hardware: Hardware, *, training: bool, four_bit: bool = False
) -> bool:
    """Whether to start vLLM here."""
    can_start = hardware.device == "cuda" and find_vllm() is not None
    if _vllm(settings).url:
        # That server only trains, as nothing vouches for its weights.
        return can_start and not training
    return asks_for_vllm(settings) or (can_start and suits_vllm(settings, four_bit=four_bit))


def tensor_parallel_size(settings: SamplingSettings, hardware: Hardware) -> int:
    if hardware.device != "cuda":
        return 1
    by_default = count_processes(settings.compute) if settings.compute.shard else 1
    return _vllm(settings).tensor_parallel_size or by_default


def launch_for(
    settings: SamplingSettings,
    hardware: Hardware,
    base: Path,
    lora_rank: int,
    weights: Path | None = None,
) -> Launch:
    gpus = range(0)
    if hardware.device == "cuda":
        first = torch.cuda.current_device()
        gpus = range(first, first + tensor_parallel_size(settings, hardware))
        if gpus.stop > torch.cuda.device_count():
            raise InputError(
                f"train.vllm.tensor_parallel_size is {len(gpus)}, "
                "which does not divide the visible GPUs. Lower it."
            )
    max_length = settings.decoding.max_context_tokens
    attention = _attention_backend() if gpus else None
    return Launch(base, weights, hardware.precision, lora_rank, max_length, tuple(gpus), attention)


def spare_share(hardware: Hardware, reserved_bytes: int = 0) -> float:
    """Frees what this process does not use, and returns the share of its GPU that vLLM can have."""
    release_memory()
    if hardware.device != "cuda":
        return 0.0
    free, total = torch.cuda.mem_get_info()
    return min(MOST_MEMORY_SHARE, (free - reserved_bytes - HEADROOM_BYTES) / total)


def start_server(settings: SamplingSettings, launch: Launch, share: float) -> VllmServer | None:
    """Starts vLLM in that share of each of its GPUs, unless the recipe names another.

    If nobody asked for it, it may fail, and the result is then None.
    """
    try:
        return VllmServer(launch, _vllm(settings).gpu_memory_utilization or share)
    except (VllmError, InputError) as error:
        if asks_for_vllm(settings) and not _vllm(settings).url:
            raise
        say(f"  Sampling with the slower built-in engine. {error}")
        return None


@contextmanager
def playing_with_vllm(
    settings: SamplingSettings, hardware: Hardware, chat: Chat, base: Path, weights: Path | None
) -> Iterator[VllmSampler | None]:
    """vLLM for a model and its trained weights, if it is to play them.

    The adapters of one base share a server.
    """
    if not uses_own_vllm(settings, hardware, training=False):
        yield None
        return
    if weights and (weights / ADAPTER_CONFIG).is_file():
        adapter = weights
        rank = read_settings(adapter / ADAPTER_CONFIG, "The adapter")["r"]
        launch = launch_for(settings, hardware, base, rank)
    else:
        adapter = None
        launch = launch_for(settings, hardware, base, 0, weights)
    server = _wake(launch) or start_server(settings, launch, spare_share(hardware))
    if server is None:
        yield None
        return
    with ExitStack() as closing:
        closing.push(server)
        sampler = VllmSampler(server.client, chat.grammars(), chat.stop_ids)
        sampler.use_adapter(adapter)
        yield sampler
        sampler.use_adapter(None)
        # A model that spans GPUs is too large to keep in the host's memory.
        if len(launch.gpus) <= 1:
            server.client.sleep()
            closing.pop_all()
            idle_servers.append(server)
    while len(idle_servers) > MOST_IDLE:
        idle_servers.pop(0).close()


def _attention_backend() -> str | None:
    """On a B200 and its kin vLLM would take FlashInfer, which compiles its kernels with nvcc."""
    major, _ = torch.cuda.get_device_capability()
    return "TRITON_ATTN" if major == 10 and not shutil.which("nvcc") else None


def _vllm(settings: SamplingSettings) -> VllmSettings:
    return settings.train.vllm or VllmSettings()


def _wake(launch: Launch) -> VllmServer | None:
    """An idle server that can do what this launch would, if there is one."""
    for server in idle_servers:
        same_model = replace(server.launch, lora_rank=launch.lora_rank) == launch
        if same_model and server.launch.lora_rank >= launch.lora_rank:
            idle_servers.remove(server)
            release_memory()
            server.client.wake()
            return server
    return None
