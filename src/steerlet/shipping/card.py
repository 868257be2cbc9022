"""The card of a merged file: what it holds, what its check found, and how each engine loads it."""

import shlex
from typing import Any

from steerlet.generation.cards import quoted
from steerlet.locations import is_local
from steerlet.shipping.engines import Format

_TITLES = {"model": "A steered language model", "adapter": "A steering adapter", "gguf": "A steering adapter"}


def commands(format: Format, lm: str, out: str) -> dict[str, str]:
    """By engine. BASE.gguf is the LM as llama.cpp has it, at any quantisation."""
    lm, path, code = shlex.quote(lm), shlex.quote(out), (repr(lm), repr(out))
    if format == "gguf":
        return {
            "llama.cpp": f"llama-server --model BASE.gguf --lora {path}",
            "Ollama": f"printf 'FROM BASE.gguf\\nADAPTER %s\\n' {path} > Modelfile && ollama create steered",
        }
    if format == "adapter":
        base = f"AutoModelForCausalLM.from_pretrained({code[0]})"
        return {
            "transformers": f"peft.PeftModel.from_pretrained({base}, {code[1]})",
            'vLLM, as the model "steered"': f"vllm serve {lm} --enable-lora --lora-modules steered={path}",
            "SGLang": f"python -m sglang.launch_server --model-path {lm} --lora-paths steered={path}",
        }
    return {
        "transformers": f'pipeline("text-generation", {code[1]})',
        "vLLM": f"vllm serve {path}",
        "SGLang": f"python -m sglang.launch_server --model-path {path}",
        "llama.cpp": f"python convert_hf_to_gguf.py {path} --outfile steered.gguf && llama-server --model steered.gguf",
    }


def findings(record: dict[str, Any]) -> dict[str, str]:
    damage = record["damage"]
    return {
        "Share of the effect kept": f"{record['kept']:.1%}",
        "KL from the plain LM": f"{damage['kl']:.3f} nats a token",
        "Perplexity under the plain LM": f"{damage['perplexity_ratio']:.2f} times that of its own text",
        "Repeated bigrams": f"{100 * damage['added_repetition']:+.1f} points",
    }


def card(record: dict[str, Any], base: str, out: str) -> str:
    """`base` is the LM's whole name, which is given only if it is a Hub id."""
    format, lm = record["format"], record["lm"]
    guides = "\n".join(f"| {one['kind']} | {one['about']} | {one['weight']:g} |" for one in record["guides"])
    found = "\n".join(f"| {name} | {value} |" for name, value in findings(record).items())
    uses = "\n".join(f"| {engine} | {quoted(line)} |" for engine, line in commands(format, lm, out).items())
    return f"""---
library_name: { {"model": "transformers", "adapter": "peft"}.get(format, "gguf") }
{"" if is_local(base) else f"base_model: {base}{chr(10)}"}tags: [steerlet]
---

# {_TITLES[format]}

It holds these guides for {quoted(lm)}, and needs no steerlet. It keeps that model's licence and limits, and has the
guides' biases.

| Guide | Learned from | Weight |
|---|---|---|
{guides}

## What its check found

The file was loaded again with `transformers`, and compared with the live guides on their replies to everyday prompts.
The share kept is 1 − KL(live ‖ file) / KL(live ‖ plain). The damage is on few prompts, and does not measure knowledge.

| | |
|---|---|
{found}

## Use

| Engine | |
|---|---|
{uses}
"""
