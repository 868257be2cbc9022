"""Whether a guide keeps the contract that the loop relies on."""

import json
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from steerlet.errors import UserError
from steerlet.generation.contract import Batch, Weighted, has
from steerlet.generation.generator import Generator
from steerlet.guide_base.saved import Guide, load_guide

_PROMPTS = ("The mayor said that the bridge", "A", "The mayor said that the harbour")
_TEXTS = [" went home.", "", " did not go to the café,\nand so on and so on", " went home.", " 東京"]
_STEPS = 4


def _check_scores(name: str, score: Callable[[str, list[str]], list[float]]) -> None:
    for prompt in ("The mayor", ""):
        together = score(prompt, list(_TEXTS))
        others = {
            "is asked again": score(prompt, list(_TEXTS)),
            "comes in another order": score(prompt, _TEXTS[::-1])[::-1],
            "comes alone": [score(prompt, [text])[0] for text in _TEXTS],
        }
        for when, scores in others.items():
            for text, first, second in zip(_TEXTS, together, scores, strict=True):
                if not math.isclose(first, second, rel_tol=1e-3, abs_tol=1e-3):
                    raise UserError(f"{name} scores {text!r} {first:g}, but {second:g} when it {when}.")


def check_text_scores(one: Weighted) -> None:
    _check_scores(one.name, one.text_scores)


def _check_token_scores(one: Weighted, generator: Generator) -> None:
    tokens = generator.lm.tokens

    def score(prompt: str, texts: list[str]) -> list[float]:
        before, *after = tokens.encode([prompt, *texts])
        found = one.scores(tokens, [before], [[ids or tokens.context([]) for ids in after]])
        if found.shape != (1, len(texts)):
            raise UserError(f"{one.name} must weigh to [prompts, continuations], not to {list(found.shape)}.")
        return found[0].tolist()

    _check_scores(one.name, score)


def _last_distributions(generator: Generator, rows: Sequence[int], kept: Sequence[int] | None = None) -> torch.Tensor:
    """Of those of the prompts, after each has written a few tokens. Halfway, only `kept` of them go on."""
    lm, prompts = generator.lm, generator.prompts([_PROMPTS[row] for row in rows])
    contexts = [prompt.context(lm.tokens) for prompt in prompts]
    with lm.running():
        state = generator.resampler.start(Batch(lm, contexts, [[("check", row)] for row in rows], _STEPS + 1, prompts))
        for step in range(_STEPS):
            tokens = state.logits().argmax(-1)
            if kept is not None and step == _STEPS // 2:
                state.select(chosen := torch.tensor(kept, device=lm.device))
                tokens = tokens[chosen]
            state.step(tokens)
        return state.logits().softmax(-1)


def _check_decoding(name: str, generator: Generator) -> None:
    every, kept = range(len(_PROMPTS)), [1, 2, 2]
    together = _last_distributions(generator, every)
    if together.isnan().any():
        raise UserError(f"{name} gives logits of NaN or +inf, or rules out every token.")
    trials = {
        "is asked again": lambda: (_last_distributions(generator, every), together),
        "has a row alone": lambda: (torch.cat([_last_distributions(generator, [row]) for row in every]), together),
        "has rows leave and repeat": lambda: (_last_distributions(generator, every, kept), together[kept]),
    }
    for when, trial in trials.items():
        found, expected = trial()
        if not (gap := float((found - expected).abs().sum(-1).max()) / 2) < 0.01:
            raise UserError(f"{name} gives another distribution when it {when}: {gap:.0%} of it moves.")


def _check_export(one: Weighted, generator: Generator) -> None:
    with tempfile.TemporaryDirectory() as folder:
        one.guide.save(folder)
        again = load_guide(folder, device=generator.lm.device, lm=generator.lm)
        guides = [replace(x, guide=again) if x is one else x for x in generator.guides]
        twin = Generator(generator.lm, guides, generator.options, progress=False)
        before, after = ([sample.token_ids for sample in own.generate(_PROMPTS)] for own in (generator, twin))
    if again.fingerprint != one.guide.fingerprint or before != after:
        raise UserError(f"{one.name} is another guide once it is saved and loaded. Keep all its state in its network.")


def check_in_use(generator: Generator) -> None:
    """The generator holds what one guide of the user's became."""
    try:
        json.dumps(generator.fingerprints())
    except TypeError as error:
        raise UserError(f"a guide's fingerprint must be a JSON value: {error}.") from None
    _check_decoding(generator.guides[0].name, generator)
    for one in generator.guides:
        if has(one.guide, "weigh"):
            _check_token_scores(one, generator)
        elif has(one.guide, "score"):
            check_text_scores(one)
        if isinstance(one.guide, Guide):
            _check_export(one, generator)
