"""Rollouts from vLLM. The update still runs on Drillyard's engine, on the tokens that vLLM drew.

TRL starts vLLM and sends it the weights. Its own `generate` is not used: that takes one grammar and no seed for a whole
batch, and makes all training processes call it equally often.
"""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Self

import numpy as np
from trl.generation import vllm_client, vllm_generation

from drillyard.engine.base import Engine
from drillyard.engine.grammar import allowed_mask
from drillyard.engine.plain import PlainEngine
from drillyard.engine.sequence_state import SequenceState
from drillyard.errors import InputError, ServiceError
from drillyard.recipe.training import VllmSettings

#: Token ids and vLLM's sampling parameters.
Request = tuple[list[int], dict[str, Any]]
Generate = Callable[[Sequence[Request]], list[Sequence[int]]]

SERVER_CONNECTIONS = 32
#: vLLM's limit for one request.
MAX_BIASED_TOKENS = 1024


class VllmSampler(PlainEngine):
    name = "vllm"

    def __init__(self, engine: Engine, generate: Generate, send_weights: Callable[[], None]) -> None:
        super().__init__(engine.model, engine.grammars, engine.stop_ids, engine.token_budget)
        self._request = generate
        self._send_weights = send_weights

    @classmethod
    def start(cls, engine: Engine, tokenizer: Any, accelerator: Any, settings: VllmSettings) -> Self:
        try:
            generation = vllm_generation.VLLMGeneration(
                engine.model,
                accelerator,
                tokenizer,
                mode="server" if settings.url else "colocate",
                server_base_url=settings.url,
                gpu_memory_utilization=settings.gpu_memory_utilization,
                max_model_length=settings.max_model_length,
                max_num_seqs=256,
            )
        except ImportError as error:
            raise InputError("train.vllm needs vLLM and a GPU. Run `pip install vllm`, or remove it.") from error

        def send_weights() -> None:
            generation.sync_weights()
            accelerator.wait_for_everyone()  # Only the first process talks to a server.

        return cls(engine, served(settings.url) if settings.url else colocated(generation.llm), send_weights)

    def reset_cache(self) -> None:
        self._send_weights()

    def _complete(self, drafts: Sequence[SequenceState], temperature: float) -> None:
        requests = [(list(draft.prompt.context), self._parameters(draft, temperature)) for draft in drafts]
        for draft, tokens in zip(drafts, self._request(requests), strict=True):
            self._replay(draft, tokens)

    def _parameters(self, draft: SequenceState, temperature: float) -> dict[str, Any]:
        prompt = draft.prompt
        grammar = None if prompt.schema is None else {"grammar": _as_lark(self.grammars.source(prompt.schema))}
        # The neutral values are spelt out, since a server fills gaps from the model's generation_config.json.
        return {
            "temperature": temperature,
            "top_p": 1.0,
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "seed": prompt.seed,
            "max_tokens": prompt.max_new_tokens,
            "stop_token_ids": list(self.stop_ids),
            "structured_outputs": grammar,
            "logit_bias": self._tokenless or None,
        }

    @cached_property
    def _tokenless(self) -> dict[int, float]:
        """A bias that keeps vLLM from drawing the ids that pad the vocabulary."""
        known, size = self.grammars.known, self.model.config.get_text_config().vocab_size
        ids = np.flatnonzero(~allowed_mask(known, size)).tolist() if known else []
        return dict.fromkeys(ids[:MAX_BIASED_TOKENS], -100.0)

    def _replay(self, draft: SequenceState, tokens: Sequence[int]) -> None:
        """Recovers the tokens allowed at each position, which training normalises over."""
        if draft.prompt.schema is not None and tokens and tokens[-1] in self.stop_ids:
            # vLLM ends a grammar with the tokenizer's end token, which need not be the chat template's.
            tokens = [*tokens[:-1], self.stop_ids[0]]
        while not draft.done and len(draft.tokens) < len(tokens):
            token = tokens[len(draft.tokens)]
            if draft.allowed and not draft.allowed.bits[token // 8] >> token % 8 & 1:
                break
            draft.write(token)
        if draft.tokens[: len(tokens)] != list(tokens):
            raise ServiceError(
                "vLLM drew a token that the action's grammar forbids. "
                "Start it with --structured-outputs-config.backend guidance, and with the recipe's base model."
            )


def colocated(llm: Any) -> Generate:
    def generate(requests: Sequence[Request]) -> list[Sequence[int]]:
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams

        prompts, settings = [], []
        for ids, parameters in requests:
            grammar = parameters["structured_outputs"] and StructuredOutputsParams(**parameters["structured_outputs"])
            prompts.append({"prompt_token_ids": ids})
            settings.append(SamplingParams(**parameters | {"structured_outputs": grammar}))
        return [done.outputs[0].token_ids for done in llm.generate(prompts, sampling_params=settings, use_tqdm=False)]

    return generate


def served(url: str) -> Generate:
    client = vllm_client.VLLMClient(base_url=url)

    def send(request: Request) -> Sequence[int]:
        try:
            return client.generate(prompts=[request[0]], generation_kwargs=request[1])["completion_ids"][0]
        except Exception as error:  # TRL raises a bare Exception for a refused request.
            raise ServiceError(f"vLLM at {url} failed: {error}") from error

    def generate(requests: Sequence[Request]) -> list[Sequence[int]]:
        with ThreadPoolExecutor(SERVER_CONNECTIONS) as connections:
            return list(connections.map(send, requests))

    return generate


def _as_lark(source: str) -> str:
    """A grammar in the form that vLLM takes.

    vLLM takes llguidance's Lark form, and hands one with a JSON part to llguidance whatever its default.
    """
    if not source.lstrip().startswith("{"):
        return source
    [grammar] = json.loads(source)["grammars"]
    return grammar.get("lark_grammar") or f"start: %json {json.dumps(grammar['json_schema'])}"
