"""The card of a merged file: what it holds, what its check found, and how each engine loads it."""

from typing import Any

from steerlet.exports.cards import quoted, verdict_section

_TITLES = {
    "model": "A steered language model",
    "adapter": "A steering adapter",
    "gguf": "A steering adapter",
    "control-vector": "A control vector",
}
_LIBRARIES = {"model": "transformers", "adapter": "peft", "gguf": "gguf", "control-vector": "gguf"}
_CHECKED = {
    "model": "The folder was loaded with `transformers`",
    "adapter": "The folder was loaded with `peft`",
    "gguf": "The file's changes were applied to the LM in `transformers`",
    "control-vector": "The file's vectors were added to the LM in `transformers`",
}


def findings(record: dict[str, Any]) -> dict[str, str]:
    lowest = record["lowest"]
    damage = record["damage"]
    return {
        "Share of the effect kept": f"{record['kept']:.1%}",
        "Where least is kept": f"{lowest['kept']:.1%} of {lowest['of']}, on {lowest['on']}",
        "KL from the plain LM": f"{damage['kl']:.3f} nats a token",
        "Perplexity under the plain LM": f"{damage['perplexity_ratio']:.2f} times that of its own text",
        "Repeated bigrams": f"{100 * damage['added_repetition']:+.1f} points",
    }


def card(record: dict[str, Any], commands: dict[str, str], hub_id: str | None) -> str:
    """`hub_id` is the LM's, unless that is a local folder."""
    format = record["format"]
    header = [f"library_name: {_LIBRARIES[format]}", "tags: [steerlet]"]
    if hub_id:
        header.append(f"base_model: {hub_id}")
    metadata = "\n".join(header)
    guides = "\n".join(
        f"| {guide['kind']} | {guide['about']} | {guide['weight']:g} | {guide['kept']:.1%} |"
        for guide in record["guides"]
    )
    found = "\n".join(f"| {name} | {value} |" for name, value in findings(record).items())
    verdicts = [line for guide in record["guides"] for line in guide.get("verdict", [])]
    about = "This is what `steerlet evaluate` found for each guide by itself, at weight 1 unless it names another."
    verdict = verdict_section(verdicts, about) if verdicts else ""
    uses = "\n".join(f"| {engine} | {quoted(command)} |" for engine, command in commands.items())
    notes = "".join(f"\n{note}\n" for note in record["notes"])
    return f"""---
{metadata}
---

# {_TITLES[format]}

It holds these guides for {quoted(record["lm"])}, and needs no steerlet. It keeps that model's licence and limits, and
has the guides' biases.

| Guide | Learned from | Weight | Kept |
|---|---|---|---|
{guides}

{verdict}## What its check found

{_CHECKED[format]}, and compared with the live guides on their replies to held-out prompts.
The share kept is 1 − KL(live ‖ file) / KL(live ‖ plain). The damage is on few prompts, and does not measure knowledge.

| | |
|---|---|
{found}

## Use

An engine that is not listed may refuse this file, or drop a part of it.

| Engine | |
|---|---|
{uses}
{notes}"""
