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


def _card(manifest: dict[str, Any], title: str, about: str, facts: dict[str, Any], uses: list[str]) -> str:
    kind, training = manifest["kind"], manifest["training"]
    facts = {"LM": f"`{manifest[kind]['lm']}`", "Data": f"`{training.get('data')}`", **facts}
    if "best_step" in training:
        facts["Weights from step"] = training["best_step"]
    table = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    commands = "\n".join(f"steerlet {use}" for use in uses)
    return f"""---
library_name: {"transformers" if kind == "language_model" else "steerlet"}
tags: [steerlet, {kind.replace("_", "-")}]
---

# {title}

{about}

| | |
|---|---|
{table}

## Metrics

{_metrics_table(training)}

## Use

```sh
{commands}
```
"""


_SCORE = "score THIS_FOLDER texts.jsonl"


def _generate(flag: str) -> str:
    return f'generate {flag} --prompt "Some text"'


def energy_card(manifest: dict[str, Any]) -> str:
    spec = manifest["energy"]
    about = (
        f"This {spec['network']} network tells real text from an LM's samples. Resampling the LM's continuations by "
        "its score makes them read more like the corpus. A high score does not mean true, and it is no general "
        "detector of machine-written text."
    )
    facts = {
        "Windows": f"{spec['prefix_tokens']} tokens of prefix, {spec['continuation_tokens']} of continuation",
        "Negatives": ", ".join(f"{name} {value}" for name, value in spec["negatives"].items()),
    }
    return _card(manifest, "A residual energy", about, facts, [_generate("--energy THIS_FOLDER"), _SCORE])


def attribute_card(manifest: dict[str, Any]) -> str:
    about = "A linear classifier on an LM's pooled hidden states. It steers that LM, and can rank any other's text."
    facts = {"Labels": ", ".join(f"`{label}`" for label in manifest["attribute"]["labels"])}
    return _card(manifest, "An attribute head", about, facts, [_generate("--attribute THIS_FOLDER:LABEL"), _SCORE])


def language_model_card(manifest: dict[str, Any]) -> str:
    about = "A causal LM, trained on the data below."
    return _card(manifest, "A language model", about, {}, [_generate("--lm THIS_FOLDER")])


def residual_lm_card(manifest: dict[str, Any]) -> str:
    about = "A second causal LM, whose logits are added to those of the frozen LM below. Alone it means nothing."
    return _card(manifest, "A residual LM", about, {}, [_generate("--residual THIS_FOLDER")])


def encoder_card(manifest: dict[str, Any]) -> str:
    spec = manifest["bridge_encoder"]
    about = (
        f"It maps each {spec['unit']} to {spec['latent_size']} numbers. Its coherence score is near 1 for typical "
        "documents and higher for jumpy ones. The score is blind to reversal, and rewards repetition."
    )
    uses = [_SCORE, "train --config bridge_decoder --model.encoder THIS_FOLDER --data.source YOUR_TEXTS"]
    return _card(manifest, "A Time Control encoder", about, {"Objective": spec["objective"]}, uses)


def decoder_card(manifest: dict[str, Any]) -> str:
    spec = manifest["bridge_decoder"]
    about = (
        "An LM fine-tuned to write whole documents. Where it is given latents, its loss compares with no other LM's."
    )
    facts = {"Conditioning": spec["conditioning"], "Sections": ", ".join(f"`{name}`" for name in spec["sections"])}
    return _card(manifest, "A Time Control decoder", about, facts, ["generate --plan THIS_FOLDER"])
