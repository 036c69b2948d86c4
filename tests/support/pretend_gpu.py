"""PyTorch's meta device as a GPU: real shapes and no numbers. It counts bytes, operators and waits for the device."""

import time
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from drillyard.engine.base import Engine
from drillyard.engine.tree import attention, lanes, lora, stacks
from drillyard.train.learner import add_adapter

QWEN2 = {"model_type": "qwen2", "num_key_value_heads": 2, "vocab_size": 151936, "tie_word_embeddings": True}
#: The published sizes of the built-in recipes' models.
CONFIGS = {
    "Qwen/Qwen2.5-0.5B-Instruct": QWEN2
    | {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14},
    "Qwen/Qwen2.5-1.5B-Instruct": QWEN2
    | {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12},
    "Qwen/Qwen2.5-7B-Instruct": QWEN2
    | {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
    | {"num_key_value_heads": 4, "vocab_size": 152064, "tie_word_embeddings": False},
    "Qwen/Qwen3-1.7B": QWEN2
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
    | {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128},
}
#: What the host reads from the device, and so every token that is drawn.
DRAWN = 1


def config_of(name, **changes):
    return AutoConfig.for_model(**CONFIGS[name] | {"max_position_embeddings": 32768} | changes)


class _FourBitProduct(torch.autograd.Function):
    """As in bitsandbytes, the weights are unpacked for the forward pass and again for the backward pass."""

    @staticmethod
    def forward(context, inputs, shape):
        context.shape = shape
        return inputs @ inputs.new_empty(shape).T

    @staticmethod
    def backward(context, gradient):
        return gradient @ gradient.new_empty(context.shape), None


class FourBitLinear(torch.nn.Linear):
    def forward(self, inputs):
        return _FourBitProduct.apply(inputs, (self.out_features, self.in_features))


class PretendGpu(TorchDispatchMode):
    def __init__(self, gibibytes=80):
        super().__init__()
        self.total, self.live, self.peak = int(gibibytes * 2**30), 0, 0
        self.syncs, self.operators, self.seconds_in_operators = 0, Counter(), 0.0
        self._seen, self._narrowed = weakref.WeakSet(), None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        started, kwargs, name = time.perf_counter(), kwargs or {}, operator.overloadpacket.__name__
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        there = [tensor.is_meta for tensor in inputs]
        if any(there) and name == "_local_scalar_dense":
            self.syncs, result = self.syncs + 1, DRAWN
        elif any(there) and name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            self.syncs, result = self.syncs + 1, torch.full(args[0].shape, DRAWN, dtype=args[0].dtype)
        else:
            result = operator(*args, **kwargs)
            made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.is_meta]
            self.syncs += bool(made) and any(not t.is_meta and t.ndim for t in inputs)
            self.operators[name] += bool(made) and not operator.is_view
            for tensor in made:
                self._count(tensor.untyped_storage())
        self.seconds_in_operators += time.perf_counter() - started
        return result

    def _count(self, storage):
        if storage not in self._seen:
            self._seen.add(storage)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size):
        self.live -= size

    def _linear(self, inputs, weight, bias=None):
        """Autocast passes over this device. Like it, this keeps its copies of trained weights until it is left."""
        keeps = self._narrowed is not None and weight.requires_grad
        if keeps and weight not in self._narrowed:
            self._narrowed[weight] = weight.bfloat16()
        narrow = self._narrowed[weight] if keeps else weight.bfloat16()
        return torch._C._nn.linear(inputs.bfloat16(), narrow, None if bias is None else bias.bfloat16())

    @contextmanager
    def _autocast(self):
        self._narrowed = {}
        yield
        self._narrowed = None

    @contextmanager
    def installed(self):
        def fused_attention(query, key, value, bias, scale):
            bias = bias.expand(*query.shape[:3], -1)
            kernel = torch.ops.aten._scaled_dot_product_efficient_attention
            return kernel(query, key, value, bias, query.requires_grad, scale=scale)[0]

        patches = [
            *(mock.patch.object(module, "linear", self._linear) for module in (torch.nn.functional, stacks, lora)),
            mock.patch.object(Engine, "precision", lambda engine: self._autocast()),
            mock.patch.object(lora, "_same_type", lambda inputs: True),
            mock.patch.object(attention, "has_flash_attention", lambda device: True),
            mock.patch.object(lanes, "scaled_dot_product_attention", fused_attention),
            mock.patch("torch.cuda.mem_get_info", lambda: (self.total - self.live - 2**30, self.total)),
            mock.patch("torch.cuda.get_device_properties", lambda device: SimpleNamespace(total_memory=self.total)),
        ]
        with ExitStack() as stack:
            for context in (*patches, self):
                stack.enter_context(context)
            yield self

    def load(self, config, recipe):
        """The model as a training holds it."""
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16 if recipe.train.lora else torch.float32
            )
            model = add_adapter(model, recipe.train.lora) if recipe.train.lora else model
            for module in model.modules() if recipe.model.load_in_4bit else ():
                if base := getattr(module, "base_layer", None):
                    # Half a byte for each weight, and a byte for the scale of each 64.
                    packed = torch.empty(base.weight.numel() * 33 // 64, dtype=torch.uint8)
                    base.__class__, base.weight = FourBitLinear, torch.nn.Parameter(packed, requires_grad=False)
        self.peak = self.live
        return model.eval()
