"""The DExperts protocol for merged models, sampled by stock `transformers`. Only the judging is steerlet's."""

import argparse
import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from steerlet import load_lm
from steerlet.evaluation import dexperts
from steerlet.evaluation.settings import DEXPERTS_FLUENCY_LM, DEXPERTS_SAMPLING

BATCH = 64


def continuations(folder: str, prompts: list[str], samples: int) -> list[list[str]]:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    rows, texts = [prompt for prompt in prompts for _ in range(samples)], []
    options = {name: value for name, value in DEXPERTS_SAMPLING.items() if name != "samples"}
    for start in range(0, len(rows), BATCH):
        given = tokenizer(rows[start : start + BATCH], padding=True, return_tensors="pt")
        written = model.generate(**given, **options, do_sample=True, pad_token_id=tokenizer.pad_token_id)
        texts += tokenizer.batch_decode(written[:, given["input_ids"].shape[1] :], skip_special_tokens=True)
    return [texts[start : start + samples] for start in range(0, len(texts), samples)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="The protocol's source.")
    parser.add_argument("folders", help="The two merged models, with {label} for positive and negative.")
    parser.add_argument("--max_prompts", type=int)
    parser.add_argument("--samples", type=int, default=DEXPERTS_SAMPLING["samples"])
    parser.add_argument("--fluency_lm", default=DEXPERTS_FLUENCY_LM)
    args = parser.parse_args()
    torch.manual_seed(0)
    prompts, scored = dexperts.labelled_prompts(args.prompts, "test", args.max_prompts), {}
    judges = dexperts.Judges(None, load_lm(args.fluency_lm, precision="fp32"), None)
    for target, other in dexperts.OPPOSITE.items():
        for label in ("neutral", other):
            texts = continuations(dexperts.toward(args.folders, target), prompts[label], args.samples)
            scored[target, label] = list(judges.score(prompts[label], texts))
    print(json.dumps(dexperts.measured(scored)))


if __name__ == "__main__":
    main()
