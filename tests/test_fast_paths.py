"""Compiled steps, lower precisions, a token loop that never waits for its device, and the benchmark's workloads."""

import logging
from collections import Counter
from functools import partial

import pytest
import stand_ins
import tiny
import torch
from plain_pplm import plain_pplm
from sides import Bench
from speed import WORKLOADS, Flops
from test_steering import PROMPTS, WORDS, greedy_distributions, sine_head
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import steerlet
from steerlet.generation import loop
from steerlet.lm import architectures
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.variants import kl_between, running_as


def changed(models, kind, **changes):
    tokens = steerlet.load_lm(models[kind], device="cpu").tokens
    return FrozenLM(tiny.causal_model(kind, len(tokens.tokenizer), **changes), tokens, kind)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_compiled_steps_are_whole_graphs_of_fixed_shapes_and_give_the_same_text(models, kind, monkeypatch):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(architectures, "_compiled", partial(torch.compile, backend=counter, fullgraph=True))
    lm = steerlet.load_lm(models[kind], device="cpu")
    plain, compiled = (steerlet.generate(PROMPTS, lm=lm, samples=2, max_new_tokens=7, compile=c) for c in (False, True))
    assert plain == compiled
    assert counter.frame_count == 1
    guides = {"words": WORDS, "pplm": steerlet.Pplm(stepsize=0.1, num_iterations=1, window_length=3)}
    found = greedy_distributions(running_as(lm, None, compile=True), PROMPTS, 6, **guides)
    torch.testing.assert_close(found, greedy_distributions(lm, PROMPTS, 6, **guides), atol=3e-4, rtol=0)
    assert counter.frame_count == 4  # PPLM's first pass, its way back, and its last pass


@pytest.mark.parametrize(
    ("kind", "changes"), [("gpt2", {"activation_function": "relu"}), ("llama", {"hidden_act": "gelu"})]
)
def test_the_way_back_through_any_activation_equals_autograd(models, kind, changes):
    lm, settings, seen = changed(models, kind, **changes), steerlet.Pplm(stepsize=0.1), []
    bag = [ids[-1] for ids in lm.tokens.encode(["the the", "the a"])]
    context = lm.tokens.context(lm.tokens.encode(PROMPTS[:1])[0])
    plain_pplm(lm.model, context, 3, settings, lambda p: seen.append(p) or int(p.argmax()), [(bag, 1)])
    found = greedy_distributions(lm, PROMPTS[:1], 3, words=WORDS, pplm=settings)[0]
    torch.testing.assert_close(found, torch.stack(seen), atol=3e-4, rtol=0)


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_lower_precision_is_near_fp32_and_tells_how_near(models, kind, precision, caplog):
    lm = steerlet.load_lm(models[kind], device="cpu")
    with caplog.at_level(logging.WARNING):
        low = running_as(lm, precision)
    assert f"{kl_between(lm, low):.2g} nats" in caplog.text
    assert 0 == kl_between(lm, lm) < kl_between(lm, low) < 0.02
    given = torch.tensor([[[9, 8, 7, 6]]])
    stock = lm.model(torch.tensor([[0, 5, 9, 8, 7]])).logits[0, 1:].log_softmax(-1).gather(1, given[0].T)[:, 0]
    torch.testing.assert_close(low.read([[0, 5]], given).log_probs[0, 0], stock, atol=0.4, rtol=0)
    assert (lm.precision, low.precision, running_as(low, "fp32")) == ("fp32", precision, lm)
    assert steerlet.generate("A", lm=lm, precision=precision, words=WORDS, max_new_tokens=3)[0].token_ids
    if precision == "int8":
        many, one = (steerlet.generate(PROMPTS, lm=low, max_new_tokens=4, batch_size=size) for size in (64, 1))
        assert many == one


def test_int8_and_compiling_are_refused_where_they_cannot_run(models):
    tokens = steerlet.load_lm(models["gpt2"]).tokens
    with pytest.raises(steerlet.UserError, match="fused back end"):
        running_as(FrozenLM(tiny.causal_model("gpt_neox", 50), tokens, "neox"), "int8")
    with pytest.raises(steerlet.UserError, match="not compiled"):
        steerlet.generate("A", lm=models["gpt2"], precision="int8", compile=True)


def test_perplexity_is_in_fp32_unless_asked(models, trained):
    lm = steerlet.load_lm(models["gpt2"], device="cpu")
    small = {"prefixes": 2, "candidates": 2, "analysed_prefixes": 0, "position_prefixes": 0, "device": "cpu"}
    exact = steerlet.evaluate(trained, **small)[0]["perplexity"]
    lm.model = lm.model.bfloat16()  # As on a GPU
    assert steerlet.evaluate(trained, lm=lm, **small)[0]["perplexity"] == exact
    asked = steerlet.evaluate(trained, precision="int8", **small)[0]["perplexity"]
    assert exact != asked == pytest.approx(exact, rel=0.2)


class HostTraffic(TorchDispatchMode):
    """Operators that read a value back from the device, or bring one from the host."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        is_masked = name.startswith("index") and isinstance(args[1], list)
        is_masked = is_masked and any(index is not None and index.dtype == torch.bool for index in args[1])
        if is_masked or name in ("_local_scalar_dense", "nonzero", "lift_fresh", "equal", "masked_select", "_unique2"):
            self.seen[name] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("case", ["plain", "words", "head", "weighted", "plan"])
def test_the_token_loop_has_no_traffic_with_the_host(models, case, request, monkeypatch):
    lm = steerlet.load_lm(models["gpt2"], device="cpu")
    given = {
        "plain": {},
        "words": {"words": [WORDS, (WORDS, -0.5)], "pplm": steerlet.Pplm(window_length=2)},
        "head": {"attribute": (sine_head(lm), "1", -1)},
        "weighted": {"words": WORDS, "attribute": (sine_head(lm), "1"), "method": "weighted"},
        "plan": {"lm": None, "force_length": True},
    }[case]
    given.update({"plan": steerlet.load(request.getfixturevalue("decoder"), device="cpu")} if case == "plan" else {})
    monkeypatch.setattr(loop, "_tokens_between_looks", lambda device: 99)
    counts = []
    for tokens in (2, 3, 6):  # The first call builds what later ones find.
        with HostTraffic() as traffic:
            steerlet.generate("A", samples=2, max_new_tokens=tokens, **{"lm": lm, **given})
        counts.append(traffic.seen)
    assert counts[1] == counts[2] != Counter()


@pytest.mark.cuda
@pytest.mark.parametrize("guides", [{}, {"words": WORDS}])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_on_a_gpu_compiled_steps_write_what_plain_ones_do(models, kind, guides):
    options = {"lm": models[kind], "device": "cuda", "precision": "fp32", "greedy": True, "max_new_tokens": 4, **guides}
    plain, compiled = (steerlet.generate(PROMPTS, compile=flag, **options) for flag in (False, True))
    assert [sample.token_ids for sample in plain] == [sample.token_ids for sample in compiled]


@pytest.fixture(scope="module")
def small_models(tmp_path_factory):
    sizes, root = {"hidden_size": 36, "num_hidden_layers": 1, "vocab_size": 256}, tmp_path_factory.mktemp("stand_ins")
    return {name: stand_ins.build(name, root, **sizes) for name in stand_ins.NAMES}


@pytest.mark.parametrize("name", [name for name in WORKLOADS if "10x" not in name or "documents" in name])
def test_both_sides_of_a_benchmark_do_their_work(small_models, name, tmp_path):
    workload, counts = WORKLOADS[name], []
    for side in (workload.ours, workload.baseline):
        work = side(Bench(small_models[workload.model], "cpu", tmp_path))
        work(2)
        with Flops() as flops:
            work(2)
        counts.append(flops.total)
    assert counts[0] >= counts[1] > 0 if workload.is_cost else counts[1] > 2 * counts[0] > 0
