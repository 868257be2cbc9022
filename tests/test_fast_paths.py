"""Compiled steps, lower precisions, a token loop that never waits for its device, and the benchmark's workloads."""

import logging
from collections import Counter

import pytest
import stand_ins
import tiny
import torch
from jobs import curve
from limits import Flops
from plain_pplm import plain_pplm
from sides import Bench
from speed import TARGETS, WORKLOADS
from test_steering import PROMPTS, WORDS, greedy_distributions, sine_head
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import steerlet
from steerlet.generation import generator, loop
from steerlet.guides.pplm import descent
from steerlet.lightning_modules import energy
from steerlet.lm import compiled as compiled_steps
from steerlet.lm import packed
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.int8 import QuickInt8Linear
from steerlet.lm.variants import kl_between, running_as


def changed(models, kind, **changes):
    tokens = steerlet.load_lm(models[kind], device="cpu").tokens
    return FrozenLM(tiny.causal_model(kind, len(tokens.tokenizer), **changes), tokens, kind)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_compiled_steps_are_whole_graphs_of_fixed_shapes_and_give_the_same_text(models, kind, monkeypatch):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(
        compiled_steps, "_compiled", lambda step, _: torch.compile(step, backend=counter, fullgraph=True)
    )
    lm = steerlet.load_lm(models[kind], device="cpu")
    plain, compiled = (steerlet.generate(PROMPTS, lm=lm, samples=2, max_new_tokens=7, compile=c) for c in (False, True))
    assert plain == compiled
    longer = [f"{prompt} and the" for prompt in PROMPTS]
    steerlet.generate(longer, lm=lm, samples=2, max_new_tokens=7, compile=True)
    assert counter.frame_count == 1
    guides = {"words": WORDS, "pplm": steerlet.Pplm(stepsize=0.1, num_iterations=1, window_length=3)}
    found = greedy_distributions(running_as(lm, None, compile=True), PROMPTS, 6, **guides)
    torch.testing.assert_close(found, greedy_distributions(lm, PROMPTS, 6, **guides), atol=3e-4, rtol=0)
    assert counter.frame_count == 4  # PPLM's first pass, its way back, and its last pass


@pytest.mark.parametrize("fault", ["no compiler", "differs"])
def test_a_long_job_is_compiled_and_goes_on_plainly_if_that_fails(models, monkeypatch, caplog, fault):
    def broken(*arguments):
        if fault == "differs":
            return torch.zeros_like(arguments[1])
        raise RuntimeError(fault)

    monkeypatch.setattr(compiled_steps, "_compiled", lambda *_: broken)
    monkeypatch.setattr(generator, "repays_compiling", lambda lm, steps: steps >= 8)
    asked = {"lm": steerlet.load_lm(models["gpt2"], device="cpu"), "samples": 2}
    steerlet.generate(PROMPTS, **asked, max_new_tokens=7)
    plain = steerlet.generate(PROMPTS, **asked, max_new_tokens=8, compile=False)
    assert "compiled step failed" not in caplog.text
    assert steerlet.generate(PROMPTS, **asked, max_new_tokens=8) == plain
    assert caplog.text.count("compiled step failed") == 1
    assert fault in caplog.text


def test_compiled_batches_write_to_one_cache_but_never_at_once(models):
    prefill = running_as(steerlet.load_lm(models["gpt2"], device="cpu"), None, True).prefill([[0, 5]])
    first, second = prefill.branch(2, 4), prefill.branch(2, 4)
    used = first.cache[0][0].fill_(torch.nan)
    assert second.cache[0][0] is not used
    del first
    assert prefill.branch(2, 4).cache[0][0] is used
    assert not used.any()


@pytest.mark.parametrize("stored_in", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3"])
def test_one_row_and_weights_in_16_bits_give_the_stock_logits(models, kind, stored_in, monkeypatch):
    tokens, ids = steerlet.load_lm(models["gpt2"]).tokens, torch.tensor([[0, 5, 9, 8, 7, 6]])
    model = tiny.causal_model(kind, len(tokens.tokenizer), **({} if kind == "gpt2" else {"num_key_value_heads": 2}))
    for weight in model.parameters():
        weight.data = weight.data.to(stored_in).float()
    lm, is_half = FrozenLM(model, tokens, kind), stored_in == torch.bfloat16 and packed.has_half()
    with lm.running():
        state, found = lm.prefill([[0, 5]]).branch(1, 4), []
        for token in ids[0, 2:]:
            state.step(token[None])
            found.append(state.logits()[0])
        torch.testing.assert_close(torch.stack(found), model(ids).logits[0, 2:], atol=2e-4, rtol=0)
    assert isinstance(lm._network.head, packed.HalfLinear) == is_half


def test_a_weight_that_fp16_cannot_hold_stays_whole():
    weight = torch.full((16, 16), 1e5)
    assert packed.narrowest(weight, error=packed.ROUNDED)(torch.ones(1, 16))[0, 0] == 16e5


def test_pplm_takes_no_steps_while_its_lists_rest_and_writes_the_same(models, monkeypatch):
    lm, found = steerlet.load_lm(models["gpt2"], device="cpu"), []
    for skips in (True, False):
        monkeypatch.setattr(descent, "is_at_hand", lambda _, skips=skips: skips)
        with Flops() as flops:
            found.append((greedy_distributions(lm, PROMPTS[:1], 12, words=WORDS), flops))
    torch.testing.assert_close(found[0][0], found[1][0], atol=1e-4, rtol=0)
    assert found[0][1].total < 0.9 * found[1][1].total


def test_only_a_run_that_names_no_precision_trains_its_energy_in_bf16(train, tmp_path, monkeypatch):
    runs = {"new": {}, "named": {"trainer.precision": "32-true"}}
    for has_bf16 in (False, True):
        monkeypatch.setattr(energy, "multiplies_in_bf16", lambda _, has=has_bf16: has)
        monkeypatch.setattr(energy, "_LARGE_NETWORK", 0)
        for name, flags in runs.items():
            train(f"{name}-{has_bf16}", {**flags, "trainer.max_steps": 3})
    for name in runs:
        exact, found = ([loss for _, loss in curve(tmp_path / f"{name}-{has}")] for has in (False, True))
        assert (exact == found) == (name != "new")
        assert found == pytest.approx(exact, abs=0.02)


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
    few, many = (low.read([[0, 5]], given.expand(1, rows, -1)).log_probs[0, 0] for rows in (1, 32))
    torch.testing.assert_close(many, few, atol=0.4, rtol=0)


@pytest.mark.parametrize("outputs", [5, 576, 1001])
@pytest.mark.parametrize(("rows", "error"), [(1, 0.01), (4, 0.001), (16, 0.001), (60, 0.03)])
def test_each_kernel_of_int8_is_near_the_plain_product(outputs, rows, error, monkeypatch):
    if rows == 16:  # Only with VNNI does rounding so few inputs pay.
        monkeypatch.setattr("steerlet.lm.int8._has_vnni", lambda: False)
    torch.manual_seed(0)
    weight, bias, x = torch.randn(outputs, 50), torch.randn(outputs), torch.randn(64 + rows, 1, 50)
    linear = QuickInt8Linear(weight, bias)
    linear(x[:64])
    found, exact = linear(x[64:]), x[64:] @ weight.T + bias
    assert found.shape == exact.shape
    assert error / 30 < (found - exact).norm() / exact.norm() < error


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_one_sample_in_int8_is_near_the_stock_model(models, kind):
    lm, ids = running_as(steerlet.load_lm(models[kind], device="cpu"), "int8"), [0, 5, 9, 8, 7, 6]
    with lm.running():
        state = lm.prefill([ids[:2]]).branch(1, 4)
        found = [state.step(torch.tensor([token])) or state.logits()[0].log_softmax(-1) for token in ids[2:]]
    exact = lm.model(torch.tensor([ids])).logits[0, 2:].log_softmax(-1)
    assert 1e-7 < (exact.exp() * (exact - torch.stack(found))).sum(1).mean() < 0.02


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
    for module in (loop, descent):
        monkeypatch.setattr(module, "is_at_hand", lambda device: False)
    counts = []
    for tokens in (2, 3, 6):  # The first call builds what later ones find.
        with HostTraffic() as traffic:
            steerlet.generate("A", samples=2, max_new_tokens=tokens, **{"lm": lm, **given})
        counts.append(traffic.seen)
    assert counts[1] == counts[2] != Counter()


@pytest.mark.cuda
@pytest.mark.parametrize("guides", [{}, {"words": WORDS}])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_on_a_gpu_compiled_steps_write_what_plain_ones_do(models, kind, guides, caplog):
    options = {"lm": models[kind], "device": "cuda", "precision": "fp32", "greedy": True, "max_new_tokens": 4, **guides}
    plain, compiled = (steerlet.generate(PROMPTS, compile=flag, **options) for flag in (False, True))
    assert [sample.token_ids for sample in plain] == [sample.token_ids for sample in compiled]
    assert "compiled step failed" not in caplog.text


@pytest.fixture(scope="module")
def small_models(tmp_path_factory):
    sizes, root = {"hidden_size": 36, "num_hidden_layers": 1, "vocab_size": 256}, tmp_path_factory.mktemp("stand_ins")
    return {name: stand_ins.build(name, root, **sizes) for name in stand_ins.NAMES}


@pytest.mark.parametrize(
    "name", [name for name, one in WORKLOADS.items() if not one.lacks and ("10x" not in name or "documents" in name)]
)
def test_both_sides_of_a_benchmark_do_their_work(small_models, name, tmp_path):
    workload, counts = WORKLOADS[name], []
    for side in (workload.ours, workload.baseline):
        work = side(Bench(small_models[workload.model], "cpu", tmp_path))
        work(2)
        with Flops() as flops:
            work(2)
        counts.append(flops.total)
    assert counts[0] >= counts[1] > 0 if workload.is_cost else counts[1] > 2 * counts[0] > 0


def test_the_work_that_the_released_commit_is_timed_on_runs_here(small_models, tmp_path):
    with Flops() as flops:
        assert TARGETS["pplm_1"].counted(Bench(small_models["gpt2"], "cpu", tmp_path))(2) > 0
    assert flops.total > 0
