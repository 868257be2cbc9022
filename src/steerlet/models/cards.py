"""Model cards for exports."""

from typing import Any


def _metrics_table(results: dict[str, Any]) -> str:
    splits = [split for split in ("validation", "test") if results.get(split)]
    if not splits:
        return "No held-out metrics were computed."
    rows = [f"| | {' | '.join(splits)} |", "|---" * (len(splits) + 1) + "|"]
    for name in results[splits[0]]:
        rows.append(f"| {name} | {' | '.join(f'{results[split][name]:.4g}' for split in splits)} |")
    return "\n".join(rows)


def energy_card(manifest: dict[str, Any]) -> str:
    spec, training = manifest["energy"], manifest["training"]
    sampling = ", ".join(f"{name} {value}" for name, value in spec["negatives"].items())
    return f"""---
library_name: steerlet
tags: [steerlet, residual-energy-model]
---

# A residual energy for `{spec["lm"]}`

This {spec["network"]} network tells real text from that LM's samples. Resampling the LM's continuations by its score
makes them read more like the corpus.

| | |
|---|---|
| Corpus | `{training["data"]}` |
| Windows | {spec["prefix_tokens"]} tokens of prefix, {spec["continuation_tokens"]} of continuation |
| Negatives | {sampling} |
| Weights from step | {training["best_step"]} |

## Metrics

{_metrics_table(training)}

## Use

```sh
steerlet generate --energy THIS_FOLDER --prompt "Some text"
steerlet score THIS_FOLDER texts.jsonl
```

A high score means that a text is more like this corpus than like this LM. It does not mean true, and it is no general
detector of machine-written text.
"""


def attribute_card(manifest: dict[str, Any]) -> str:
    spec, training = manifest["attribute"], manifest["training"]
    return f"""---
library_name: steerlet
tags: [steerlet, pplm]
---

# An attribute head for `{spec["lm"]}`

A linear classifier on that LM's pooled hidden states. It steers that LM, and no other.

| | |
|---|---|
| Data | `{training["data"]}` |
| Labels | {", ".join(f"`{label}`" for label in spec["labels"])} |

## Metrics

{_metrics_table(training)}

## Use

```sh
steerlet generate --attribute THIS_FOLDER:LABEL --prompt "Some text"
steerlet score THIS_FOLDER texts.jsonl
```
"""


def language_model_card(manifest: dict[str, Any]) -> str:
    training = manifest["training"]
    return f"""---
library_name: transformers
tags: [steerlet]
---

# `{manifest["language_model"]["lm"]}`, fine-tuned on `{training["data"]}`

## Metrics

{_metrics_table(training)}

## Use

```sh
steerlet generate --lm THIS_FOLDER --prompt "Some text"
```
"""
