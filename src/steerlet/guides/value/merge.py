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
from steerlet.guides.value.guide import Value, weakness
from steerlet.lm.adapters import base_of, has_adapter, merged
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.names import portable_name, split_revision
from steerlet.lm.pretrained import pretrained, pretrained_weights
from steerlet.lm.probe_texts import JUDGING_TEXT, probe
from steerlet.lm.tokens import Tokens
from steerlet.storage import replacing, write_json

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


def _fold(guide: Value, lm: FrozenLM, dtype: torch.dtype) -> Tensor:
    """Give the model an output layer of its own, which holds the guide. Return that layer's weight."""
    layer, down = lm.output_layer, guide.network.down
    factors = guide.network.token_factors(layer)
    exact = layer.table.float().addmm(factors, down.T)
    states = lm.prefill([probe(JUDGING_TEXT, lm.tokens, lm.limit)]).states()[0].float()
    plain = layer.uncapped(states)
    wanted, rounded = (
        layer.capped(plain + layer.scale * states @ (table - layer.table).T)
        for table in (exact, exact.to(dtype).float())
    )
    if (lost := _kl(wanted, rounded)) > _MOST_ROUNDING * (own := _kl(wanted, layer.capped(plain))) + 1e-9:
        notice(
            f"Rounding the output layer to {dtype} moves it by a KL of {lost:.2g} nats a token, and the guide by "
            f"{own:.2g}. --dtype float32 keeps it exact."
        )
    lm.model.get_output_embeddings().weight = nn.Parameter(exact.to(dtype), False)
    for config in (lm.model.config, lm.model.config.get_text_config()):
        config.tie_word_embeddings = False
        vars(config).pop("transformers_weights", None)  # Our own exports name their file.
    return lm.model.to(dtype).get_output_embeddings().weight


def _card(lm_name: str, parts: list[dict[str, Any]], warnings: list[str]) -> str:
    base = "" if Path(lm_name).exists() else f"base_model: {lm_name}\n"
    rows = "\n".join(f"| `{one['reward']}` | `{one['against'] or '-'}` | {one['weight']:g} |" for one in parts)
    rows = "\n\n".join([rows, *warnings])
    return f"""---
library_name: transformers
{base}tags: [steerlet, value]
---

# A steered language model

This is `{lm_name}` with steerlet's value guides merged into its output layer, which is no longer tied to its
embeddings. It keeps that model's licence and limits, and has its rewards' biases.

| Reward | Less | Weight |
|---|---|---|
{rows}

It needs no steerlet:

```python
from transformers import pipeline

print(pipeline("text-generation", "THIS_FOLDER")("Some text", do_sample=True, top_p=0.9))
```
"""


def merge_guides(
    guides: list[tuple[Value, float]], out: Path, lm: str | None, dtype: Dtype | None, trust_remote_code: bool
) -> None:
    if dtype not in (*get_args(Dtype), None):
        raise UserError(f"dtype is {dtype!r}, but must be {' or '.join(get_args(Dtype))}.")
    guide, out = Value.summed(guides), out.resolve()
    name = portable_name(lm or guide.lm_name)
    _check_room(out, name)
    stored = pretrained(AutoConfig, base_of(name) or name, trust_remote_code).dtype or torch.float32
    wanted = getattr(torch, dtype) if dtype else stored
    model = pretrained_weights(
        AutoModelForCausalLM, name, trust_remote_code, stored if stored == wanted else torch.float32
    )
    tokens, name = Tokens.load(name, trust_remote_code), split_revision(name)[0]
    guide.check_serves(FrozenLM(model, tokens, name, fused=False))
    if (is_adapted := has_adapter(model)) and wanted != torch.float32:
        notice(f"The adapter {name} is merged too, and rounded to {wanted}. --dtype float32 keeps it exact.")
    frozen = FrozenLM(merged(model), tokens, name, fused=False)
    with frozen.running():
        table = _fold(guide, frozen, wanted)

    parts = [{"reward": one.spec.reward, "against": one.spec.against, "weight": weight} for one, weight in guides]
    weak = ((one.spec.reward, weakness(one.manifest.get("training", {}))) for one, _ in guides)
    warnings = [f"For `{reward}`: {warning}" for reward, warning in weak if warning]
    for warning in warnings:
        notice(warning)
    older = out.with_name(f".{out.name}.older")
    shutil.rmtree(older, ignore_errors=True)
    with replacing(out, keep_old_as=older) as partial:
        shutil.rmtree(partial, ignore_errors=True)
        model.save_pretrained(partial, save_original_format=not is_adapted)  # That would be the adapter's.
        tokens.tokenizer.save_pretrained(partial)
        (partial / "README.md").write_text(_card(name, parts, warnings), encoding="utf-8")
        for weights in partial.glob("*.safetensors"):  # safetensors leaves them to the owner alone.
            shutil.copymode(partial / "README.md", weights)
        del model, frozen
        again = pretrained_weights(AutoModelForCausalLM, str(partial), trust_remote_code, wanted)
        if not again.get_output_embeddings().weight.equal(table):
            raise SteerletError(f"{type(again).__name__} ties its output layer again as it loads")
        write_json(partial / RECORD, {"lm": name, "guides": parts, "files": sorted(x.name for x in partial.iterdir())})
    shutil.rmtree(older, ignore_errors=True)
