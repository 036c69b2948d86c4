"""Starting the sampler of a training's rollouts, and keeping it in step with the weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from drillyard.core.errors import InputError
from drillyard.core.progress import say
from drillyard.core.recipe.decoding import DecodingSettings
from drillyard.core.recipe.training import ComputeSettings, TrainSettings
from drillyard.engine.memory import optimiser_bytes
from drillyard.engine.models.hardware import release_memory
from drillyard.engine.sampler import Sampler
from drillyard.engine.vllm import launching
from drillyard.engine.vllm.client import VllmClient, VllmError
from drillyard.engine.vllm.sampler import VllmSampler
from drillyard.train import distributed
from drillyard.train.learner import Learner


@dataclass(frozen=True)
class _Settings:
    train: TrainSettings
    compute: ComputeSettings
    decoding: DecodingSettings


class WeightSync(ABC):
    """Gives a sampler the weights that are being trained."""

    sampler: Sampler

    @abstractmethod
    def with_current_weights(self) -> AbstractContextManager[Sampler]:
        """Yields the sampler, with the weights as they are now. Every process must enter it."""


def start_sampler(
    learner: Learner, train: TrainSettings, method: str, cleanup: ExitStack
) -> WeightSync:
    """Starts what is to write the rollouts, until `cleanup` closes. Every process must call it."""
    if train.vllm and train.vllm.url:
        return _Served(learner, train.vllm.url, train.vllm.shared_folder, cleanup)
    settings = _Settings(train, learner.settings.compute, learner.settings.decoding)
    hardware = learner.hardware
    # The other methods sample so little that vLLM is started for them only on request.
    if method != "grpo" and not launching.asks_for_vllm(settings):
        return _BuiltIn(learner)
    four_bit = learner.settings.four_bit
    suits = launching.uses_own_vllm(settings, hardware, training=True, four_bit=four_bit)
    if not all(distributed.gather([suits])):
        return _BuiltIn(learner)

    team = min(launching.tensor_parallel_size(settings, hardware), distributed.local_size())
    # vLLM takes the same share of each of a team's GPUs, so the fullest decides.
    own_share = launching.spare_share(hardware, optimiser_bytes(learner.engine.model))
    share = min(distributed.from_team(own_share, team))
    servers = cleanup.enter_context(ExitStack())
    address = None
    if distributed.rank() % team == 0:
        lora_rank = train.lora.rank if train.lora else 0
        launch = launching.launch_for(settings, hardware, learner.base, lora_rank)
        server = launching.start_server(settings, launch, share)
        if server:
            servers.push(server)
            address = server.client.address
    address = distributed.from_leader(address, team)
    if not all(distributed.gather([address])) or address is None:
        servers.close()
        return _BuiltIn(learner)
    return _Colocated(learner, address, team, cleanup)


class _BuiltIn(WeightSync):
    """The engine samples from the trained weights themselves."""

    def __init__(self, learner: Learner) -> None:
        self.sampler = learner.engine

    @contextmanager
    def with_current_weights(self) -> Iterator[Sampler]:
        self.sampler.reset_cache()
        yield self.sampler


class _Colocated(WeightSync):
    """A vLLM on the GPUs of each team of processes, whose first runs it. It sleeps in updates."""

    sampler: VllmSampler

    def __init__(self, learner: Learner, address: str, team: int, cleanup: ExitStack) -> None:
        self.sampler = _vllm_sampler(learner, address)
        self._learner = learner
        self._team = team
        self._leads = distributed.rank() % team == 0
        self._is_asleep = False
        own_folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="drillyard-weights-")))
        self._folder = distributed.from_leader(own_folder, distributed.local_size())
        self._writes = self._folder == own_folder

    @contextmanager
    def with_current_weights(self) -> Iterator[Sampler]:
        learner, sampler = self._learner, self.sampler
        learner.save(self._folder if self._writes else None, learner.hardware.dtype)
        if learner.hardware.device == "cuda":
            release_memory()
        distributed.barrier()
        if self._leads:
            self._load()
        sampler.adapter = distributed.from_leader(sampler.adapter, self._team)
        yield sampler
        distributed.barrier()
        if self._leads:
            sampler.client.sleep()
            self._is_asleep = True
        distributed.barrier()

    def _load(self) -> None:
        if self._is_asleep:
            self.sampler.client.wake()
        if self._learner.settings.lora:
            self.sampler.use_adapter(self._folder)
        else:
            self.sampler.client.load_weights(self._folder)


class _Served(WeightSync):
    """A server on other GPUs, which all processes share. The first of them sends it the weights."""

    sampler: VllmSampler

    def __init__(
        self, learner: Learner, url: str, shared_folder: str | None, cleanup: ExitStack
    ) -> None:
        self.sampler = _vllm_sampler(learner, url)
        self._learner = learner
        if not self.sampler.has_logprobs:
            say(
                "  Warning: start vLLM with --logprobs-mode processed_logprobs, "
                "or its mismatch stays uncorrected."
            )
        self._send: Callable[[], None] = self._send_adapter
        self._folder = None
        if not (learner.settings.lora and self.sampler.client.takes_adapters()):
            self._send = _all_weights_through_trl(learner, url)
        elif distributed.is_rank_zero():
            self._folder = _folder_for_server(shared_folder, cleanup)
            cleanup.callback(self._unload)

    @contextmanager
    def with_current_weights(self) -> Iterator[Sampler]:
        self._send()
        self.sampler.adapter = distributed.from_leader(self.sampler.adapter, distributed.size())
        yield self.sampler
        distributed.barrier()

    def _send_adapter(self) -> None:
        self._learner.save(self._folder)
        if self._folder is None:
            return
        for file in self._folder.iterdir():
            file.chmod(0o644)
        try:
            self.sampler.use_adapter(self._folder)
        except VllmError as error:
            if error.status is None:
                raise
            raise InputError(
                f"{error} The server must see {self._folder.parent} under that path, which "
                "train.vllm.shared_folder sets, and must run with --enable-lora and a "
                "--max-lora-rank of at least train.lora.rank."
            ) from error

    def _unload(self) -> None:
        with suppress(VllmError):
            self.sampler.use_adapter(None)


def _vllm_sampler(learner: Learner, address: str) -> VllmSampler:
    return VllmSampler(VllmClient(address), learner.engine.grammars, learner.chat.stop_ids)


def _folder_for_server(parent: str | None, cleanup: ExitStack) -> Path:
    if parent:
        Path(parent).mkdir(parents=True, exist_ok=True)
    temporary = TemporaryDirectory(prefix="drillyard-adapter-", dir=parent)
    folder = Path(cleanup.enter_context(temporary))
    folder.chmod(0o755)  # The server may run as another user.
    return folder


def _all_weights_through_trl(learner: Learner, url: str) -> Callable[[], None]:
    """TRL's transfer over NCCL, for a full set of weights or a server that takes no adapter."""
    fix = (
        "Train a LoRA adapter, and start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and "
        "--enable-lora."
    )
    if learner.shards or learner.hardware.device != "cuda":
        raise InputError(
            f"vLLM at {url} would need all the weights, which only an unsharded GPU can send. {fix}"
        )
    if learner.settings.lora:
        say(
            "  Warning: vLLM takes no adapter, so it gets merged weights, which lose much of a "
            f"small update. {fix}"
        )
    from accelerate import Accelerator
    from trl.generation.vllm_generation import VLLMGeneration

    model, tokenizer = learner.engine.model, learner.chat.tokenizer
    try:
        transfer = VLLMGeneration(
            model, Accelerator(), tokenizer, mode="server", server_base_url=url
        )
    except ImportError as error:
        raise InputError(
            f"Sending all the weights needs vLLM here too. Run `pip install vllm`. Or: {fix}"
        ) from error
    return transfer.sync_weights
