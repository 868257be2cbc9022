"""An LM of four tokens, whose continuations can be enumerated, and energies that look their scores up."""

import itertools
import math
from collections import Counter

import torch

from steerlet.guides.energy.guide import Energy, EnergySpec
from steerlet.keys import digest

PROMPT = [1, 2]


def enumerate_lm(lm, length, prompt=PROMPT):
    """P of every continuation up to its EOS, by stock transformers."""
    exact, every = Counter(), torch.tensor(list(itertools.product(range(4), repeat=length)))
    with torch.no_grad():
        logits = lm.model(torch.cat([torch.tensor([0, *prompt]).expand(len(every), -1), every], dim=1)).logits
    log_p = logits[:, -length - 1 : -1].double().log_softmax(-1).gather(2, every[..., None]).sum((1, 2))
    for ids, value in zip(every.tolist(), log_p.tolist(), strict=True):
        exact[tuple(lm.tokens.through_eos(ids))] += math.exp(value)
    return exact


def tilted(base, score):
    z = sum(p * math.exp(score(ids)) for ids, p in base.items())
    return Counter({ids: p * math.exp(score(ids)) / z for ids, p in base.items()}), math.log(z)


def distance(samples, exact):
    """Total variation. A sample is a Sample or a Candidate."""
    seen = Counter((*(s.ids if hasattr(s, "ids") else s.token_ids), *[0] * s.ended) for s in samples)
    return sum(abs(seen[ids] / len(samples) - exact[ids]) for ids in exact.keys() | seen.keys()) / 2


class Lookup(Energy):
    """It is quick enough for a hundred thousand candidates."""

    def __init__(self, lm, length, score):
        self.lookup, network = score, torch.nn.Identity()
        network.tokens, network.sums = lm.tokens, False
        name = digest([score(ids) for ids in itertools.product(range(4), repeat=length)])  # Caches go by the spec.
        spec = EnergySpec(
            name, lm.name, lm.fingerprint, 8, length, None, {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
        )
        super().__init__(network, spec)

    def weigh(self, tokens, prompts, continuations):
        return torch.tensor(
            [[self.lookup(tuple(ids)) for ids in group] for group in continuations], dtype=torch.float64
        )
