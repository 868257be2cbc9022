"""The card of a merged file: what it holds, what its check found, and how each engine loads it."""

from collections.abc import Iterable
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
    """What a merge's check found, as text for people, by its heading."""
    lowest = record["lowest"]
    damage = record["damage"]
    return {
        "Share of the effect kept": f"{record['kept']:.1%}",
        "Where least is kept": f"{lowest['kept']:.1%} of {lowest['of']}, on {lowest['on']}",
        "KL from the plain LM": f"{damage['kl']:.3f} nats a token",
        "Perplexity under the plain LM": f"{damage['perplexity_ratio']:.2f} times that of its own text",
        "Repeated bigrams": f"{100 * damage['added_repetition']:+.1f} points",
    }


def _table_rows(rows: Iterable[Iterable[str]]) -> str:
    lines = ["| " + " | ".join(cells) + " |" for cells in rows]
    return "\n".join(lines)


def _metadata(format: str, hub_id: str | None) -> str:
    """The YAML header that the Hub reads."""
    lines = [f"library_name: {_LIBRARIES[format]}", "tags: [steerlet]"]
    if hub_id:
        lines.append(f"base_model: {hub_id}")
    return "\n".join(lines)


def _guide_cells(guide: dict[str, Any]) -> list[str]:
    return [guide["kind"], guide["about"], f"{guide['weight']:g}", f"{guide['kept']:.1%}"]


def _verdict(guides: list[dict[str, Any]]) -> str:
    """The section for the guides' verdicts, which is empty if none was evaluated."""
    lines = []
    for guide in guides:
        lines += guide.get("verdict", [])
    if not lines:
        return ""
    about = "This is what `steerlet evaluate` found for each guide by itself, at weight 1 unless it names another."
    return verdict_section(lines, about)


def card(record: dict[str, Any], commands: dict[str, str], hub_id: str | None) -> str:
    """The card in Markdown. `commands` are by engine, and `hub_id` is the LM's, unless that is a local folder."""
    format = record["format"]
    metadata = _metadata(format, hub_id)
    guides = _table_rows(_guide_cells(guide) for guide in record["guides"])
    verdict = _verdict(record["guides"])
    measures = _table_rows(findings(record).items())
    uses = _table_rows((engine, quoted(command)) for engine, command in commands.items())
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
{measures}

## Use

An engine that is not listed may refuse this file, or drop a part of it.

| Engine | |
|---|---|
{uses}
{notes}"""
