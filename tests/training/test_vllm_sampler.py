"""TRL's real vLLM code, against a stand-in that accepts only what the pinned vLLM's source does."""

import json
import re
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import llguidance
import llguidance.hf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.generation import vllm_client, vllm_generation

from drillyard.errors import ServiceError
from drillyard.training.vllm_sampler import VllmSampler, served
from tests.support import vllm_source
from tests.support.engines import SCHEMA, learner, prompts

pytestmark = pytest.mark.slow

PARAMETERS = "sampling_params.py"


class StandIn:
    """Samples from its own copy of the weights, under the grammar as vLLM's guidance back end reads it."""

    def __init__(self, model, **_):
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.vocabulary = llguidance.hf.from_tokenizer(
            AutoTokenizer.from_pretrained(model), self.model.config.vocab_size
        )
        self.llm_engine = mock.Mock()
        self.llm_engine.model_executor.driver_worker.model_runner.model.load_weights = self.load_weights
        self.reset_prefix_cache = mock.Mock()
        kinds = SimpleNamespace(JSON=0, JSON_OBJECT=1, REGEX=2, GRAMMAR=3)
        self.serialise = vllm_source.function(
            "v1/structured_output/backend_guidance.py",
            "serialize_guidance_grammar",
            llguidance=llguidance,
            StructuredOutputOptions=kinds,
        )

    def load_weights(self, pairs):
        for name, weight in pairs:
            self.model.get_parameter(name).data.copy_(weight)

    @torch.no_grad()
    def complete(self, ids, grammar, settings):
        matcher = grammar and llguidance.LLMatcher(self.vocabulary, self.serialise(3, grammar))
        generator, tokens = torch.Generator().manual_seed(settings.seed), []
        while len(tokens) < settings.max_tokens and not set(tokens[-1:]) & set(settings.stop_token_ids):
            allowed = torch.ones(self.model.config.vocab_size, dtype=torch.bool)
            if matcher:
                allowed = torch.tensor(list(matcher.compute_logit_bias()), dtype=torch.bool)
            logits = self.model(torch.tensor([ids + tokens])).logits[0, -1] if allowed.sum() > 1 else allowed * 1.0
            for token, bias in (settings.logit_bias or {}).items():
                logits[int(token)] += bias
            chances = (logits.masked_fill(~allowed, -torch.inf) / (settings.temperature or 1e-6)).softmax(0)
            tokens.append(torch.multinomial(chances, 1, generator=generator).item())
            if matcher:
                matcher.consume_token(tokens[-1])
        return tokens

    def generate(self, prompts, **options):
        assert options.keys() <= vllm_source.parameters("entrypoints/llm.py", "LLM", "generate")
        assert prompts[0].keys() <= vllm_source.fields("inputs/llm.py", "TokensPrompt")
        assert "token_ids" in vllm_source.fields("outputs.py", "CompletionOutput")
        completions = [
            self.complete(prompt["prompt_token_ids"], getattr(settings.structured_outputs, "grammar", None), settings)
            for prompt, settings in zip(prompts, options["sampling_params"], strict=True)
        ]
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=tokens)]) for tokens in completions]


def accepting(name):
    known = vllm_source.fields(PARAMETERS, name)

    def construct(**values):
        assert values.keys() <= known
        return SimpleNamespace(**values)

    return construct


@pytest.fixture
def server(tiny, monkeypatch):
    stand_in, known = (
        StandIn(tiny()),
        vllm_source.fields("entrypoints/openai/completion/protocol.py", "CompletionRequest"),
    )

    class Handler(BaseHTTPRequestHandler):
        def reply(self, body, status=200):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.reply({"data": [{"id": "tiny"}]})

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path != "/v1/completions" or request.keys() - known or request["max_tokens"] > 1024:
                return self.reply({"error": "refused"}, 400)
            [ids], grammar = request["prompt"], (request["structured_outputs"] or {}).get("grammar")
            tokens = stand_in.complete(ids, grammar, SimpleNamespace(**request))
            return self.reply({"choices": [{"prompt_token_ids": ids, "token_ids": tokens, "logprobs": None}]})

        def log_message(self, *_):
            pass

    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda **_: True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_a_model_learns_from_colocated_rollouts(project, monkeypatch):
    classes = {name: accepting(name) for name in ("SamplingParams", "StructuredOutputsParams")}
    monkeypatch.setitem(sys.modules, "vllm", mock.Mock())
    monkeypatch.setitem(sys.modules, "vllm.sampling_params", SimpleNamespace(**classes))
    monkeypatch.setattr(vllm_generation, "LLM", StandIn, raising=False)
    monkeypatch.setattr(vllm_generation, "is_vllm_available", lambda **_: True)
    with mock.patch.dict("os.environ"):  # TRL sets the variables of a distributed run.
        result = project.run("train.steps=12", "train.vllm={}", "train.group_size=4", until="train")
    rewards = [metric.value for metric in project.mlflow.get_metric_history(result["run_id"], "train/reward")]
    # The stand-in's own weights only improve if they are sent.
    assert rewards[0] < 0.5 < 0.8 < sum(rewards[-4:]) / 4


@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["free", "grammar"])
def test_a_server_gives_the_rows_of_the_engine(tiny, server, schema):
    made = learner(tiny(), lora=None)
    asked = prompts(made.chat, schema, samples=1)
    assert VllmSampler(made.engine, served(server), mock.Mock()).sample(asked, 0) == made.engine.sample(asked, 0)


def test_a_refused_request_and_a_forbidden_token_are_service_errors(tiny, server):
    made = learner(tiny())
    [prompt, *_] = prompts(made.chat, SCHEMA)
    with pytest.raises(ServiceError, match="vLLM at http"):
        VllmSampler(made.engine, served(server), mock.Mock()).sample([replace(prompt, max_new_tokens=2000)], 1.0)
    with pytest.raises(ServiceError, match="forbids"):
        VllmSampler(made.engine, lambda requests: [[50] * 30], mock.Mock()).sample([prompt], 1.0)


def test_vllm_hands_the_grammar_to_llguidance_by_default(tiny):
    made, generate = learner(tiny()), mock.Mock(side_effect=StopIteration)
    with pytest.raises(StopIteration):
        VllmSampler(made.engine, generate, mock.Mock()).sample(prompts(made.chat, SCHEMA)[:1], 1.0)
    [(_, parameters)] = generate.call_args.args[0]
    # It tries xgrammar first, and falls back when this conversion fails.
    with pytest.raises(ValueError, match="not defined"):
        convert = vllm_source.function("v1/structured_output/utils.py", "convert_lark_to_ebnf", re=re)
        convert(parameters["structured_outputs"]["grammar"])


def test_without_vllm_the_message_names_the_fix(project):
    assert "pip install vllm" in project.run("train.vllm={}", until="train", expect=2)["error"]
