"""A real vLLM on a CPU, from the environment that `make servers` gives it."""

import os

import pytest

from tests.support.servers import PREFIX, Server, answers, free_port

#: vLLM's CPU kernels need heads of 32 or 64.
FOR_VLLM = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
#: Without these it looks for the machine's outside address, and reports its use.
QUIET = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "TORCH_COMPILE_DISABLE": "1",
}


def vllm_program():
    path = PREFIX / "vllm" / "bin" / "vllm"
    if not path.exists():
        pytest.fail(f"{path} is missing. Run `make servers`.")
    return path


def path_with_vllm():
    return f"{os.environ['PATH']}{os.pathsep}{vllm_program().parent}"


class Vllm(Server):
    """`vllm serve`, as a user starts it."""

    def __init__(self, log, model, *options, **environment):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        local = ("--host=127.0.0.1", f"--port={port}", "--enforce-eager", "--distributed-executor-backend=uni")
        super().__init__(
            [vllm_program(), "serve", model, *options, *local],
            log,
            lambda: answers(f"{self.url}/health"),
            env=os.environ | QUIET | environment,
        )
