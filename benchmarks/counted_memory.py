"""What an LM of Qwen3-8B's shape would take on an 80 GB card, counted and not measured.

The code runs on tensors that have shapes and no data, and the bytes of those that are alive are added up. That leaves
out the allocator's waste and the kernels' scratch space.
"""

import weakref
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import stand_ins
import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from steerlet.lm import memory
from steerlet.lm.decoding import Prefill
from steerlet.lm.forward import Forward
from steerlet.lm.sampling import draw
from steerlet.models.settings import Sampling
from steerlet.networks.backbones import enable_gradient_checkpointing, set_dropout
from steerlet.networks.lora import with_lora

CARD, HOST = 80e9, torch.device("cpu")


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.alive, self.peak, self.known = 0, 0, weakref.WeakSet()

    def _freed(self, size: int) -> None:
        self.alive -= size

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if storage not in self.known:
                self.known.add(storage)
                self.alive += storage.nbytes()
                weakref.finalize(storage, self._freed, storage.nbytes())
        self.peak = max(self.peak, self.alive)
        return result


def built(name: str, kind: Any = transformers.AutoModelForCausalLM, dtype: torch.dtype = torch.bfloat16) -> Any:
    return kind.from_config(stand_ins.config_of(name), dtype=dtype)


def sample(lm: Any, contexts: int, length: int, copies: int, new_tokens: int) -> None:
    """The cache has all of its room from the start, so two steps show the peak."""
    (forward := Forward(lm)).use_shared_attention()
    with torch.no_grad():
        rows = Prefill(forward, [[5] * length] * contexts, HOST).branch(copies, new_tokens)
        for _ in range(2):
            tokens = draw(rows.logits(), torch.rand(contexts * copies, 2, dtype=torch.float64), Sampling())
            rows.next_logits = forward(rows.cache, tokens[:, None])[0][:, 0]
        if copies == 1:  # Finished rows leave.
            rows.select(torch.arange(contexts * 7 // 8))


def train(network: Any, rows: int, length: int, before: Callable[[], None] = lambda: None) -> None:
    optimiser = torch.optim.AdamW([x for x in network.train().parameters() if x.requires_grad], foreach=False)
    for _ in range(2):
        before()
        with torch.autocast("cpu", torch.bfloat16):
            output = network(input_ids=(ids := torch.full((rows, length), 5)), use_cache=False)[0].float()
        torch.nn.functional.cross_entropy(output.flatten(0, 1), ids.flatten()).backward()
        del output
        for parameter in optimiser.param_groups[0]["params"]:  # A step reads its count, which has no value here.
            optimiser.state[parameter].setdefault("moments", torch.zeros(2, *parameter.shape))
        optimiser.zero_grad()


def language_model() -> str:
    enable_gradient_checkpointing(model := built("qwen3_8b"), "the LM")
    train(with_lora(model, 16), 8, 1024)
    return "language_model with LoRA and gradient checkpointing, 8 × 1,024 tokens"


def energy() -> str:
    lm, encoder = built("qwen3_8b"), built("roberta_large", transformers.AutoModel, torch.float32)
    set_dropout(encoder, 0)
    train(encoder, 24 * 5, 162, lambda: sample(lm, 24, 120, 4, 40))
    return "energy_8b"


def causal_energy() -> str:
    enable_gradient_checkpointing(backbone := (lm := built("qwen3_8b")).base_model, "the LM")
    train(with_lora(backbone, 16), 24 * 5, 161, lambda: sample(lm, 24, 120, 4, 40))
    return "the same with a causal network, LoRA and gradient checkpointing"


def generate() -> str:
    lm, rows = built("qwen3_8b"), range(512)
    footprint, free = memory.Footprint.of(lm.config, 2), CARD - 2 * lm.num_parameters()
    with patch.object(memory, "free_bytes", lambda _: free):
        parts = footprint.in_parts(rows, HOST, lambda x: footprint.of_batch(len(x), 32, 1, 1024), lambda x: [len(x)])
    sample(lm, parts[0], 32, 1, 1024)
    return f"generate for 512 prompts and 1,024 tokens, in batches of {parts[0]}"


def main() -> None:
    for case in (language_model, energy, causal_energy, generate):
        # Moving a module swaps its tensors, which those with no data do not allow. None needs to move.
        with patch.object(torch.nn.Module, "to", lambda self, *_, **__: self), FakeTensorMode(), Counter() as counter:
            told = case()
        print(f"{told}: {counter.peak / 1e9:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
