"""A value guide folded into its LM's output layer, E' = E (I + β U), and saved as a stock Hugging Face model."""

import json
import shutil
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from steerlet.console import notice
from steerlet.errors import SteerletError, UserError
from steerlet.generation.cards import quoted
from steerlet.generation.export import stopping_config
from steerlet.guides.value.guide import Value
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.probe_texts import JUDGING_TEXT, probe
from steerlet.locations import without_path
from steerlet.models.adapters import base_of, merged, untie
from steerlet.models.names import portable_name, split_revision
from steerlet.models.pretrained import pretrained, pretrained_weights
from steerlet.storage import exclusively, replacing, write_json
from steerlet.tokenization.tokens import Tokens

Dtype = Literal["float32", "bfloat16", "float16"]
#: It lists a merged folder's files. Only a folder that holds no others is replaced.
RECORD = "steerlet_merge.json"
_MOST_ROUNDING = 0.1  # Of the guide's own KL


def _check_room(out: Path, lm_name: str) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file, which no merge wrote. Give a new or empty folder as --out.")
    try:
        ours = {RECORD, *json.loads((out / RECORD).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    others = sorted({path.name for path in out.iterdir()} - ours)
    if others or Path(lm_name) == out:
        held = f"{others[0]}, which no merge wrote" if others else "the LM that is being merged into"
        raise UserError(f"{out} holds {held}. Give a new or empty folder as --out.")


def _kl(wanted: Tensor, found: Tensor) -> float:
    p, q = wanted.double().log_softmax(-1), found.double().log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


def _fold(guide: Value, lm: FrozenLM) -> None:
    """Give the model an output layer of its own, which holds the guide."""
    layer = lm.output_layer
    exact = layer.table.float().addmm(guide.network.token_factors(layer), guide.network.down.T)
    lm.model.get_output_embeddings().weight = nn.Parameter(exact, False)
    untie(lm.model)
    for config in (lm.model.config, lm.model.config.get_text_config()):
        vars(config).pop("transformers_weights", None)  # Our own exports name their file.


def _card(lm_name: str, parts: list[dict[str, Any]]) -> str:
    base = "" if Path(lm_name).exists() else f"base_model: {lm_name}\n"
    rows = "\n".join(f"| {quoted(x['reward'])} | {quoted(x['against'] or '-')} | {x['weight']:g} |" for x in parts)
    return f"""---
library_name: transformers
{base}tags: [steerlet, value]
---

# A steered language model

This is {quoted(without_path(lm_name))} with steerlet's value guides merged into its output layer, which is no
longer tied to its embeddings. It keeps that model's licence and limits, and has its rewards' biases.

| Reward | Less | Weight |
|---|---|---|
{rows}

It needs no steerlet:

```python
from transformers import pipeline

print(pipeline("text-generation", "THIS_FOLDER")("Some text", do_sample=True, top_p=0.9))
```
"""


def _logits(model: Any, ids: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """In fp32 arithmetic, with the weights as `dtype` would hold them."""
    weights = {name: one for name, one in model.named_parameters() if not one.to(dtype).float().equal(one)}
    with torch.no_grad():
        rounded = {name: one.to(dtype).float() for name, one in weights.items()}
        return torch.func.functional_call(model, rounded, (), {"input_ids": ids, "use_cache": False}).logits[0]


def _guided_model(guide: Value, name: str, dtype: Dtype | None, trust_remote_code: bool) -> tuple[Any, Tokens]:
    """By default in the LM's stored dtype, unless rounding to that would lose much of what is merged."""
    model = pretrained_weights(AutoModelForCausalLM, name, trust_remote_code, torch.float32)
    tokens = Tokens.load(name, trust_remote_code)
    guide.check_serves(lm := FrozenLM(model, tokens, split_revision(name)[0]))
    ids = torch.tensor([probe(JUDGING_TEXT, tokens, lm.limit)])
    plain = _logits(model, ids)
    with lm.running():
        _fold(guide, FrozenLM(merged(model), tokens, lm.name))
    stored = pretrained(AutoConfig, base_of(name) or name, trust_remote_code).dtype or torch.float32
    wanted, exact = getattr(torch, dtype) if dtype else stored, _logits(model, ids)
    lost, own = _kl(exact, _logits(model, ids, wanted)), _kl(exact, plain)
    if lost > _MOST_ROUNDING * own + 1e-9:
        told = f"Rounding to {wanted} moves the model by a KL of {lost:.2g} nats a token, and the guide by {own:.2g}."
        notice(f"{told} {'--dtype float32 keeps it exact' if dtype else 'So it is saved in float32'}.")
        wanted = wanted if dtype else torch.float32
    model.generation_config = stopping_config(model, tokens.tokenizer)
    return model.to(wanted), tokens


def merge_guides(
    guides: list[tuple[Value, float]], out: Path, lm: str | None, dtype: Dtype | None, trust_remote_code: bool
) -> None:
    if dtype not in (*get_args(Dtype), None):
        raise UserError(f"dtype is {dtype!r}, but must be {' or '.join(get_args(Dtype))}.")
    guide, out = Value.summed(guides), out.resolve()
    name, older = portable_name(lm or guide.lm_name), out.with_name(f".{out.name}.older")
    parts = [
        {
            "reward": without_path(one.spec.reward),
            "against": one.spec.against and without_path(one.spec.against),
            "weight": weight,
        }
        for one, weight in guides
    ]
    _check_room(out, name)  # Before the lock too, which leaves a file beside it.
    with exclusively(out):
        _check_room(out, name)
        model, tokens = _guided_model(guide, name, dtype, trust_remote_code)
        table, base = model.get_output_embeddings().weight, split_revision(name)[0]
        shutil.rmtree(older, ignore_errors=True)
        with replacing(out, keep_old_as=older) as partial:
            shutil.rmtree(partial, ignore_errors=True)
            model.save_pretrained(partial, save_original_format=not base_of(name))  # That would be the adapter's.
            tokens.tokenizer.save_pretrained(partial)
            (partial / "README.md").write_text(_card(base, parts), encoding="utf-8")
            for weights in partial.glob("*.safetensors"):  # safetensors leaves them to the owner alone.
                shutil.copymode(partial / "README.md", weights)
            del model
            again = pretrained_weights(AutoModelForCausalLM, str(partial), trust_remote_code, table.dtype)
            if not again.get_output_embeddings().weight.equal(table):
                raise SteerletError(f"{type(again).__name__} ties its output layer again as it loads")
            files = sorted(path.name for path in partial.iterdir())
            write_json(partial / RECORD, {"lm": without_path(base), "guides": parts, "files": files})
        shutil.rmtree(older, ignore_errors=True)
