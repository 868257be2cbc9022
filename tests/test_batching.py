"""The server's engine: jobs that share the LM's passes give what each gives alone."""

import copy
import gc
from functools import partial

import families
import pytest
import tiny
import torch
from test_engine import MODELS
from test_steering import WORDS
from torch.utils._python_dispatch import TorchDispatchMode
from values import e_count, random_vector

from steerlet.api import generator
from steerlet.generation.prompts import ExactPrompt
from steerlet.guide_base.linear import LowRankSteering
from steerlet.lm import memory
from steerlet.lm.forward import Forward
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.joint_steps import JointSteps, Step
from steerlet.lm.low_rank import Factors, residual_maps, shape_of
from steerlet.lm.pages import PAGE_SLOTS
from steerlet.serving import log_probs
from steerlet.serving.engine import Engine, EngineJob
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
        engine.submit(EngineJob(lambda i=index, c=call: found.__setitem__(i, c()), end, bytes=1))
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


class Operators(TorchDispatchMode):
    """Counts all but views, which launch nothing."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **(kwargs or {}))


def ids_of(length, first=0):
    return [1 + (first + 7 * place) % 49 for place in range(length)]


def step_all(joint, batches, token=3):
    joint.take([Step(batch, torch.full((len(batch.next_logits),), token)) for batch in batches])


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "lfm2"])
def test_a_round_of_64_requests_takes_about_the_operators_of_a_round_of_2(models, name):
    lm = family(models, name)
    shape = shape_of(lm.model.get_submodule(module := residual_maps(lm.model, 0)[0]))
    adapter = {module: Factors(*(torch.ones(size, 1) for size in shape))}
    vectors = {0: torch.ones(lm.width)}

    def operators(requests):
        joint = JointSteps()
        batches = []
        for number in range(requests):
            guides = {"vectors": vectors, "changes": adapter} if number % 2 else {}
            batches.append(lm.prefill([ids_of(1 + number)], **guides).branch(1 + number % 2, 4))
        steps = [Step(batch, torch.full((len(batch.next_logits),), 3)) for batch in batches]
        joint.take(steps)  # They move into pages.
        with Operators() as counted:
            joint.take(steps)
        return counted.count

    with lm.running():
        assert 0 < operators(64) <= 1.5 * operators(2)


_WITH_LATENT_KEYS = next(changes for kind, changes in MODELS if kind == "deepseek_v3")
_WITH_A_CAP = next(changes for kind, changes in MODELS if kind == "gemma2")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *((name, families.FAMILIES[name].changes) for name in ("qwen3", "gpt_oss", "lfm2")),
        ("mistral", {"num_key_value_heads": 2, "sliding_window": PAGE_SLOTS + 5}),
        ("deepseek_v3", _WITH_LATENT_KEYS),
        ("gemma2", _WITH_A_CAP),
    ],
)
def test_texts_of_many_pages_get_the_logits_of_transformers_as_others_come_and_go(models, kind, changes):
    stock = tiny.causal_model(kind, 50, **changes, max_position_embeddings=4 * PAGE_SLOTS)
    stock.set_attn_implementation("eager")
    lm = FrozenLM(copy.deepcopy(stock), Tokens.load(models["letters"]), kind)
    joint = JointSteps()
    texts = {}  # Each batch's rows

    def begin(length, copies, contexts=1):
        prompts = [ids_of(length, first) for first in range(contexts)]
        batch = lm.prefill(prompts).branch(copies, 8)
        texts[batch] = [ids for ids in prompts for _ in range(copies)]
        return batch

    def step(*batches):
        joint.take([Step(batch, torch.arange(1, 1 + len(texts[batch]))) for batch in batches])
        for batch in batches:
            texts[batch] = [[*ids, token] for token, ids in enumerate(texts[batch], 1)]
            wanted = stock(torch.tensor(texts[batch]), use_cache=False).logits[:, -1]
            torch.testing.assert_close(batch.logits(), wanted, atol=2e-4, rtol=1e-4)

    with lm.running():
        leaving = begin(2 * PAGE_SLOTS, 1)
        crossing = begin(PAGE_SLOTS - 1, 1)
        sharing = begin(PAGE_SLOTS + 9, 3, contexts=2)
        step(leaving, crossing, sharing)
        short = begin(2, 2)
        step(short, crossing, sharing)  # One sits this out, and one needs a new page.
        step(sharing, leaving, short, crossing)
        del texts[leaving], leaving
        step(crossing, short, sharing)
        sharing.select(torch.tensor([2, 2, 0, 4]))
        texts[sharing] = [texts[sharing][row] for row in (2, 2, 0, 4)]
        step(crossing, sharing)
        step(crossing)
        step(short, sharing, crossing)


def test_the_fused_kernel_gives_pages_what_products_do(models):
    def logits(dtype):
        """Only fp32 on a CPU is left to products."""
        model = tiny.causal_model("mistral", 50, num_key_value_heads=2, sliding_window=PAGE_SLOTS)
        lm = FrozenLM(model.to(dtype), Tokens.load(models["letters"]), "tiny")
        with lm.running():
            batches = [lm.prefill([ids_of(PAGE_SLOTS + 2)]).branch(copies, 2) for copies in (1, 3)]
            step_all(JointSteps(), batches)
            return torch.cat([batch.logits() for batch in batches])

    torch.testing.assert_close(logits(torch.float16), logits(torch.float32), atol=0.03, rtol=0)


def test_a_request_of_nan_reaches_no_other_beside_it_or_after_it(models):
    lm = family(models, "llama")
    joint = JointSteps()
    with lm.running():
        broken = lm.prefill([ids_of(20)], vectors={0: torch.full((lm.width,), torch.nan)}).branch(1, 4)
        beside, after = (lm.prefill([ids_of(3)]).branch(1, 4) for _ in range(2))
        step_all(joint, [beside, broken])
        assert broken.logits().isnan().all()
        del broken
        step_all(joint, [beside, after])
        assert beside.logits().isfinite().all()
        assert after.logits().isfinite().all()


def test_a_long_request_pads_no_short_one_and_pages_are_freed_as_requests_end(models):
    tokens = Tokens.load(models["gpt2"])
    lm = FrozenLM(tiny.causal_model("llama", len(tokens.tokenizer), max_position_embeddings=1024), tokens, "tiny")
    engine = Engine(lm, 64)
    pool = engine.joint_steps.pools.own
    for length, new_tokens in [(10 * PAGE_SLOTS - 8, 3), *[(3, 5)] * 7]:
        writer = generator(lm=lm, progress=False, max_new_tokens=new_tokens)
        engine.submit(
            EngineJob(partial(list, writer.generate_encoded([ExactPrompt("", ids_of(length))])), print, bytes=1)
        )
    pages = []
    gc.disable()  # They must not wait for it.
    try:
        with torch.enable_grad():
            while engine.waiting or engine.tasks:
                engine._round()
                pages.append(pool.used)
    finally:
        gc.enable()
    assert pages == [17, 17, 7, 7, 0]
    assert not pool.layers


def test_a_request_waits_for_the_memory_that_those_under_way_may_yet_take(models, monkeypatch):
    lm = family(models, "llama")
    engine = Engine(lm, 64)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 2**27)
    job = EngineJob(print, print, bytes=2**26)
    assert engine._has_room_for(job)
    lease = engine.joint_steps.pools.own.lease(texts=1, room=2**26 // lm.footprint.cached_per_token)
    assert not engine._has_room_for(job)
    del lease
    assert engine._has_room_for(job)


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
        engine.submit(EngineJob(partial(begun.append, number), end, bytes=1))

    for number in range(3):
        engine.submit(EngineJob(partial(admit, number), end))
    with torch.enable_grad():
        engine.run()
    assert begun == [0, 1, 2]
