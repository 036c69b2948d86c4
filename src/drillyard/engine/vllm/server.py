"""A vLLM server of the run's own, on the run's GPUs.

As a process apart, it can live in another Python environment, it batches requests as they come,
and ending it frees all its memory. It listens on a socket file that only this user can open.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from drillyard.core.credentials import redact
from drillyard.core.errors import InputError
from drillyard.core.progress import say
from drillyard.engine.models.files import OWN_ADAPTER
from drillyard.engine.vllm.client import VllmClient, VllmError, socket_address

START_SECONDS = 1800
STOP_SECONDS = 10
#: The sizes that vLLM makes room for.
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# It ends the server's process group when its standard input closes, even if this process is killed.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill -s KILL 0) & exec "$@" </dev/null 3<&-'
_PRIVATE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
_ROUTES = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
_ON_CPU = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "TORCH_COMPILE_DISABLE": "1",
}
#: With these, vLLM would take itself for one of the training's processes.
_NOT_INHERITED = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_",
    "TORCHELASTIC_",
    "VLLM_API_KEY",
)


@dataclass(frozen=True)
class Launch:
    """What a server is started with."""

    #: The folder with the tokenizer, and with the weights unless `weights` holds all of them.
    base: Path
    weights: Path | None
    precision: str
    lora_rank: int
    max_length: int | None
    #: By their numbers in this process. There are none on a CPU.
    gpus: Sequence[int]
    #: The attention backend, if the choice is not left to vLLM.
    attention: str | None = None


def find_vllm() -> str | None:
    beside_python = str(Path(sys.executable).parent)
    return shutil.which("vllm", path=os.pathsep.join([beside_python, os.environ.get("PATH", "")]))


class VllmServer(AbstractContextManager["VllmServer"]):
    def __init__(self, launch: Launch, memory_share: float) -> None:
        program = find_vllm()
        if program is None:
            raise InputError(
                "The recipe asks for vLLM, which is not installed. Run `pip install vllm`, or put "
                "its `vllm` command on PATH, or remove train.vllm and compute.sampler."
            )
        if launch.lora_rank > LORA_RANKS[-1]:
            raise InputError(
                f"vLLM takes no adapter above rank {LORA_RANKS[-1]}. Lower train.lora.rank."
            )
        if launch.lora_rank and launch.gpus and launch.precision == "float32":
            raise InputError(
                "On a GPU, vLLM applies adapters only in 16 bits. Set compute.precision: auto, or "
                "remove train.vllm and compute.sampler."
            )
        say("  Starting vLLM.")
        self.launch = launch
        self._scratch = TemporaryDirectory(prefix="drillyard-vllm-")
        socket = Path(self._scratch.name, "socket")
        self._log = Path(self._scratch.name, "log")
        self.client = VllmClient(socket_address(socket))
        command = [program, "serve", str(self._model()), "--uds", str(socket)]
        command += _options(launch, memory_share)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", _TETHER, "sh", *command],
                env=_environment(launch.gpus),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self._wait_until_up()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        workers = []
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            workers = psutil.Process(self._process.pid).children(recursive=True)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        # The GPU's memory is free only once they have gone, and the next model is sized by it.
        psutil.wait_procs(workers, timeout=STOP_SECONDS if self.launch.gpus else 0)
        self._scratch.cleanup()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, VllmError) and error.status in (None, 500):
            say(f"  vLLM's last errors:\n{self._errors()}")
        self.close()

    def _model(self) -> Path:
        base = self.launch.base
        weights = self.launch.weights
        if weights or not (base / OWN_ADAPTER).is_dir():
            return weights or base
        from drillyard.engine.models.merge import merge

        # vLLM applies one adapter at a time, so the user's own goes into the weights.
        merged = Path(self._scratch.name, "model")
        merge(base, None, merged, self.launch.precision, stop_ids=[0])
        (merged / "generation_config.json").unlink()
        return merged

    def _wait_until_up(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self.client.is_up():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise VllmError(
                    f"vLLM did not start. Mend that, or set compute.sampler: builtin.\n"
                    f"{self._errors()}"
                )
            time.sleep(0.2)

    def _errors(self) -> str:
        log = self._log.read_text(errors="replace")
        lines = [line for line in log.splitlines() if " WARNING " not in line]
        # One failure is repeated for every open request, and would push its cause out of sight.
        by_message = {line.partition("Error: ")[2]: line for line in lines if "Error: " in line}
        shown = list(by_message.values()) or lines
        return redact("\n".join(line[:400] for line in shown[-6:]))


#: Servers that sleep until another player needs them.
idle_servers: list[VllmServer] = []


def close_idle_servers() -> None:
    while idle_servers:
        idle_servers.pop().close()


def _options(launch: Launch, memory_share: float) -> list[str]:
    options = [
        f"--tokenizer={launch.base}",
        f"--dtype={launch.precision}",
        f"--max-model-len={launch.max_length or 'auto'}",
        "--generation-config=vllm",
        "--logprobs-mode=processed_logprobs",
        "--structured-outputs-config.backend=guidance",
        "--disable-uvicorn-access-log",
    ]
    if launch.lora_rank:
        max_rank = min(rank for rank in LORA_RANKS if rank >= launch.lora_rank)
        options += ["--enable-lora", f"--max-lora-rank={max_rank}"]
    if launch.attention:
        options.append(f"--attention-backend={launch.attention}")
    if not launch.gpus:
        # On a CPU, vLLM 0.29 crashes when it splits the prompt of a request that has a seed.
        return [
            *options,
            "--enforce-eager",
            "--distributed-executor-backend=uni",
            "--no-enable-chunked-prefill",
        ]
    return [
        *options,
        f"--tensor-parallel-size={len(launch.gpus)}",
        f"--gpu-memory-utilization={memory_share:.3f}",
        "--enable-sleep-mode",
    ]


def _environment(gpus: Sequence[int]) -> dict[str, str]:
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)
    }
    if not gpus:
        return _ON_CPU | inherited | _PRIVATE | _ROUTES
    # Sleeping needs an allocator of vLLM's own, which these settings would break.
    inherited = {
        name: value for name, value in inherited.items() if not name.endswith("ALLOC_CONF")
    }
    visible = inherited.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[number] if visible else str(number) for number in gpus]
    return inherited | _PRIVATE | _ROUTES | {"CUDA_VISIBLE_DEVICES": ",".join(names)}
