"""The server's engine: jobs that share the LM's passes give what each gives alone."""

import families
import pytest
import torch
from test_steering import WORDS
from values import e_count, random_vector

from steerlet.api import generator
from steerlet.generation.linear import LowRankSteering
from steerlet.generation.prompts import ExactPrompt
from steerlet.lm.forward import Forward
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import Factors, residual_maps, shape_of
from steerlet.serving import log_probs
from steerlet.serving.engine import Engine, Job
from steerlet.tokenization.tokens import Tokens

PROMPTS = ["Police denied the old mill again and again", "A", "The mayor", "A b"]


class Hooking:
    """Its hook lasts for its whole batch."""

    def steer(self, batch, start):
        batch.lm.model.get_input_embeddings().register_forward_hook(lambda *given: -given[2])
        return start(batch)


def family(models, name):
    tokens = Tokens.load(models["gpt2"])
    return FrozenLM(families.build(name, len(tokens.tokenizer)), tokens, name)


def at_once(lm, calls):
    found, ended, engine = [None] * len(calls), [], Engine(lm, 64)

    def end(error):
        ended.append(error)
        if len(ended) == len(calls):
            engine.stop()

    for index, call in enumerate(calls):
        engine.submit(Job(lambda i=index, c=call: found.__setitem__(i, c()), end, bytes=1))
    with torch.enable_grad():
        engine.run()
    assert ended == [None] * len(calls)
    return found


def assert_as_alone(lm, settings):
    writers = [generator(lm=lm, progress=False, max_new_tokens=5 + n, seed=n, **own) for n, own in enumerate(settings)]
    calls = [lambda w=w, n=n: list(w.generate(PROMPTS[n % len(PROMPTS)])) for n, w in enumerate(writers)]
    alone = [[x.token_ids for x in call()] for call in calls]
    assert [[x.token_ids for x in samples] for samples in at_once(lm, calls)] == alone


@pytest.mark.parametrize("name", families.FAMILIES)
def test_texts_of_any_family_share_a_pass(models, name, monkeypatch):
    lm, read, rows = family(models, name), Forward._read, []
    monkeypatch.setattr(Forward, "_read", lambda *given: rows.append(len(given[2])) or read(*given))
    assert_as_alone(lm, [{}, {"samples": 3, "top_p": 0.8}, {"guides": random_vector(lm)}, {"greedy": True}])
    assert max(rows) == (6 if lm.forward.shares_contexts else 3)


def test_no_guide_reaches_another_request(models):
    lm = family(models, "llama")
    shape = shape_of(lm.model.get_submodule(name := residual_maps(lm.model, 0)[-1]))
    adapter = LowRankSteering({name: Factors(*(torch.ones(size, 1).cumsum(0).sin() for size in shape))})
    scored = {"scorer": e_count, "candidates": 4, "resample": "smc", "block_tokens": 2}
    assert_as_alone(lm, [{"guides": Hooking()}, {}, {"guides": adapter}, {"words": WORDS}, scored, {}])


def test_plain_log_probabilities_are_those_of_transformers(models, monkeypatch):
    lm, ids = family(models, "gemma2"), list(range(3, 15))
    wanted = lm.model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(11), ids[1:]]
    monkeypatch.setattr(log_probs, "_TOKENS_AT_ONCE", 4)
    found = log_probs.scored(generator(lm=lm), ExactPrompt("", ids[:1]), ids[1:], 1)
    assert [one.log_prob for one in found] == pytest.approx(wanted.tolist(), abs=1e-4)
