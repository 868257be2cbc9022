"""The server's engine: jobs that share the LM's passes give what each gives alone."""

from functools import partial

import families
import pytest
import tiny
import torch
from test_steering import WORDS
from values import e_count, random_vector

from steerlet.api import generator
from steerlet.generation.prompts import ExactPrompt
from steerlet.guide_base.linear import LowRankSteering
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


@pytest.mark.parametrize("build", [lambda: tiny.byte_tokenizer([tiny.END]), tiny.piece_tokenizer])
def test_tokens_that_split_a_character_give_its_bytes_and_its_offset(build):
    tokens = Tokens(build())
    lm = FrozenLM(tiny.causal_model("gpt2", len(tokens.tokenizer)), tokens, "tiny")
    text = " café 天气 at dawn"
    (ids,) = tokens.continuations([text])
    found = log_probs.scored(generator(lm=lm), ExactPrompt("", tokens.encode(["The"])[0]), ids, 20)

    content = log_probs.of_chat(found)["content"]
    assert b"".join(bytes(token["bytes"]) for token in content) == text.encode()
    assert all(other["bytes"] for other in content[0]["top_logprobs"])
    completion = log_probs.of_completion(found)
    assert "bytes:\\xe5" in completion["tokens"]
    assert text[completion["text_offset"][-1] :] == completion["tokens"][-1]


def test_requests_are_admitted_and_begun_in_the_order_they_came(models):
    engine = Engine(family(models, "llama"), most_jobs=1)
    begun = []

    def end(_):
        if len(begun) == 3:
            engine.stop()

    def admit(number):
        engine.submit(Job(partial(begun.append, number), end, bytes=1))

    for number in range(3):
        engine.submit(Job(partial(admit, number), end))
    with torch.enable_grad():
        engine.run()
    assert begun == [0, 1, 2]
