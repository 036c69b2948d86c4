"""Models, rows and a reference computation that shares no code with the engine."""

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from drillyard.core.recipe import Recipe
from drillyard.engine.sampler import SamplingRequest
from drillyard.envs.actions import object_schema
from drillyard.train.inputs import LearnerSettings
from drillyard.train.learner import Learner

SCHEMA = object_schema(dest={"enum": [4, 5, 16]}, why={"type": "string", "maxLength": 4})


def learner(folder, *, engine="tree", budget=1024, precision="float32", **train):
    """A model whose adapter is not zero, so that every factor has a gradient."""
    compute = {"engine": engine, "token_budget": budget, "device": "cpu", "precision": precision}
    made = Learner(LearnerSettings.of(Recipe(name="test", env="logiflow", compute=compute, train=train)), folder)
    generator = torch.Generator().manual_seed(1)
    for name, parameter in made.engine.model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.05, generator=generator)
    return made


def prompts(chat, schema=None, samples=4, temperature=1.0):
    questions = ["Load 5%, open: node 4", "Load 5%, disrupted: node 6, and much more besides", "Source 3"]
    system = {"role": "system", "content": "You route freight to shops on time."}
    contexts = [chat.context([system, {"role": "user", "content": question}]) for question in questions]
    return [
        SamplingRequest(context, 40 if schema else 5 + sample, 10 * index + sample, schema, temperature=temperature)
        for index, context in enumerate(contexts)
        for sample in range(samples)
    ]


def reference_scores(model, row, temperature=1.0):
    """Log-probabilities and entropies of one row, alone and unpadded."""
    logits = model(input_ids=torch.tensor([row.context + row.sampled])).logits[0, len(row.context) - 1 : -1]
    logprobs, entropies = [], []
    for position, token in enumerate(row.sampled):
        ids = list(range(logits.shape[1]))
        if row.allowed:
            bits = np.unpackbits(np.frombuffer(row.allowed[position].bits, np.uint8), bitorder="little")
            ids = np.flatnonzero(bits).tolist()
        distribution = torch.distributions.Categorical(logits=logits[position, ids] / temperature)
        logprobs.append(distribution.log_prob(torch.tensor(ids.index(token))))
        entropies.append(distribution.entropy())
    return torch.stack(logprobs), torch.stack(entropies)


def take_gradients(model):
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    assert gradients
    return gradients


def counted_tokens(engine):
    """A list that gains the number of tokens in each pass through the model."""
    passes = []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
    return passes


def counted_flops(work):
    # PyTorch has no formula for the product that adds in place.
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        work()
    return counter.get_total_flops()
