"""Choosing the device and the precision."""

import atexit
import ctypes
import gc
import json
import os
import platform
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import psutil
import torch

from drillyard.core.errors import InputError
from drillyard.core.recipe.training import ComputeSettings
from drillyard.core.rendering.defaults import judged_precision
from drillyard.storage.records.decoding import DECODING, ServedDecoding

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
#: M_TRIM_THRESHOLD, and M_MMAP_THRESHOLD at its largest.
_MALLOC_OPTIONS = {-1: 128 * 1024**2, -3: 32 * 1024**2}
#: oneDNN builds a kernel of about 0.7 MB for each shape of a product, and would keep 1,024 of them.
#: Trees have ever new shapes, and a pass uses about a hundred.
KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_KEPT_KERNELS = 192


@dataclass(frozen=True)
class Hardware:
    device: str
    dtype: torch.dtype
    #: One process holds a model that is too large for one GPU, with some of its layers on each.
    spread: bool = False

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def choose_hardware(compute: ComputeSettings) -> Hardware:
    device = _choose_device(compute)
    if device == "cuda" and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # cuDNN plans every new shape of attention at length, and each decoded token is a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    alone = os.environ.get("WORLD_SIZE", "1") == "1"
    spread = compute.shard and alone and device == "cuda" and torch.cuda.device_count() > 1
    if compute.precision == "auto":
        return Hardware(device, _fastest_dtype(device), spread)
    return Hardware(device, getattr(torch, compute.precision), spread)


def _choose_device(compute: ComputeSettings) -> str:
    if compute.device != "cpu" and torch.cuda.is_available():
        return "cuda"
    if compute.device != "cuda":
        return "cpu"
    raise InputError(
        f"compute.device is cuda, but {why_no_gpu()}. Fix that, or set compute.device: cpu."
    )


def why_no_gpu() -> str:
    """Why PyTorch has no GPU to use, as a clause."""
    if torch.version.cuda is None:
        return "this build of PyTorch has no CUDA support"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # It tells a missing card from a driver that is too old.
        cause = " ".join(str(error).split()).rstrip(".")
        return f"PyTorch's build for CUDA {torch.version.cuda} cannot start: {cause}"
    return "no GPU is visible"


def _fastest_dtype(device: str) -> torch.dtype:
    if device == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    # Without these instructions bfloat16 is emulated, and several times slower than float32.
    features = torch.cpu.get_capabilities()
    native = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def hardware_for(folder: Path, compute: ComputeSettings) -> Hardware:
    """The hardware that plays a model."""
    hardware = choose_hardware(compute)
    by_default = compute.precision == "auto" and hardware.dtype == torch.bfloat16
    # Such a version would lose its update by being loaded as bfloat16.
    if by_default and _is_float16_version(folder):
        dtype = torch.float16 if hardware.device == "cuda" else torch.float32
        return replace(hardware, dtype=dtype)
    return hardware


def _is_float16_version(folder: Path) -> bool:
    if not (folder / DECODING).is_file():
        return False
    return json.loads((folder / "config.json").read_bytes()).get("dtype") == "float16"


def served_hardware(
    folder: Path, compute: ComputeSettings, decoding: ServedDecoding | None
) -> Hardware:
    """The hardware that plays a model, in the precision that it was judged in if that is known."""
    hardware = hardware_for(folder, compute)
    if decoding is None:
        return hardware
    precision = judged_precision(decoding.model_dump(), hardware.device)
    return replace(hardware, dtype=getattr(torch, precision)) if precision else hardware


def count_processes(compute: ComputeSettings) -> int:
    if choose_hardware(compute).device == "cpu":
        return compute.processes or 1
    gpus = torch.cuda.device_count()
    if (compute.processes or 0) > gpus:
        raise InputError(
            f"compute.processes is {compute.processes}, but {gpus} GPUs are visible. Lower it."
        )
    return compute.processes or gpus


@cache
def settle_heap() -> None:
    """Sets up the memory allocator, before the first model loads."""
    # The libraries' million objects stay, and each collection would visit them all.
    gc.collect()
    gc.freeze()
    atexit.register(_unfreeze_for_triton)
    # By default glibc gives a layer's activations back, and the next layer faults them in again.
    if _GLIBC:
        for option, value in _MALLOC_OPTIONS.items():
            _GLIBC.mallopt(option, value)
    for variable in KERNEL_CACHES:
        os.environ.setdefault(variable, str(_KEPT_KERNELS))


def _unfreeze_for_triton() -> None:
    """Lets the last collection free Triton's objects, which it would report as leaked."""
    # Without Triton, that collection would only cost time.
    if "triton" in sys.modules:
        gc.unfreeze()


class HeapTrimmer:
    """Keeps a training's memory from creeping up.

    Steps of differing lengths leave holes in the heap that later ones do not fit. Handing them back
    costs the next step its page faults, so it is done only once the process has grown by a quarter.
    """

    def __init__(self) -> None:
        self._settled: int | None = None

    def after_step(self) -> None:
        resident = psutil.Process().memory_info().rss
        if self._settled is None:
            self._settled = resident
        elif _GLIBC and resident > 1.25 * self._settled:
            _GLIBC.malloc_trim(0)
            self._settled = None


def release_memory() -> None:
    """Frees the memory of models that are no longer used.

    Models sit in reference cycles, so without this two would be resident at once.
    """
    gc.collect()
    torch.cuda.empty_cache()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
