"""Compiled steps, lower precisions, and the benchmark's workloads."""

import gc
import logging

import pytest
import stand_ins
import tiny
import torch
import transformers
from jobs import curve
from limits import Flops
from sides import Bench
from speed import TARGETS, WORKLOADS
from test_steering import PROMPTS, WORDS, greedy_distributions
from torch._dynamo.testing import CompileCounterWithBackend
from values import random_vector

import steerlet
from steerlet.guides.pplm import descent
from steerlet.lightning_modules import energy
from steerlet.lm import graphs
from steerlet.lm.forward import Forward
from steerlet.lm.variants import in_precision, kl_from_fp32


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_compiled_step_is_one_whole_graph_and_gives_the_same_text(models, kind, monkeypatch, caplog):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(Forward.__call__, backend=counter, fullgraph=True)
    monkeypatch.setattr(graphs, "_compiled", lambda: compiled)
    options = {"lm": steerlet.load_lm(models[kind], device="cpu"), "samples": 2, "max_new_tokens": 7}
    assert steerlet.generate(PROMPTS, compile=True, **options) == steerlet.generate(PROMPTS, **options)
    assert (counter.frame_count, "could not" in caplog.text) == (1, False)


def test_a_step_that_was_compiled_without_a_vector_does_not_drop_it(models, monkeypatch):
    torch._dynamo.reset()
    compiled = torch.compile(Forward.__call__, backend="eager", fullgraph=True)
    monkeypatch.setattr(graphs, "_compiled", lambda: compiled)
    lm = steerlet.load_lm(models["llama"], device="cpu")
    options = {"lm": lm, "samples": 2, "max_new_tokens": 7}
    steerlet.generate(PROMPTS, compile=True, **options)
    options["guides"] = random_vector(lm, size=5.0)
    assert steerlet.generate(PROMPTS, compile=True, **options) == steerlet.generate(PROMPTS, **options)


def test_a_step_that_cannot_be_compiled_runs_as_it_is(models, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "_compiled", lambda: lambda *_: 1 / 0)
    options = {"lm": steerlet.load_lm(models["gpt2"], device="cpu"), "samples": 2, "max_new_tokens": 7}
    assert steerlet.generate(PROMPTS, compile=True, **options) == steerlet.generate(PROMPTS, **options)
    assert caplog.text.count("division by zero") == 1


def test_pplm_takes_no_steps_while_its_lists_rest_and_writes_the_same(models, monkeypatch):
    lm, found = steerlet.load_lm(models["gpt2"], device="cpu"), []
    for skips in (True, False):
        monkeypatch.setattr(descent, "is_on_host", lambda _, skips=skips: skips)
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


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_lower_precision_is_near_fp32_and_tells_how_near(models, kind, precision, caplog):
    lm = steerlet.load_lm(models[kind], device="cpu")
    with caplog.at_level(logging.WARNING):
        low = in_precision(lm, precision)
    assert f"{kl_from_fp32(lm.model, low):.2g} nats" in caplog.text
    assert abs(kl_from_fp32(lm.model, lm)) < 1e-9 < kl_from_fp32(lm.model, low) < 0.02
    given = torch.tensor([[[9, 8, 7, 6]]])
    stock = lm.model(torch.tensor([[0, 5, 9, 8, 7]])).logits[0, 1:].log_softmax(-1).gather(1, given[0].T)[:, 0]
    torch.testing.assert_close(low.teacher_force([[0, 5]], given).log_probs[0, 0], stock, atol=0.4, rtol=0)
    assert (lm.precision, low.precision, in_precision(low, "fp32")) == ("fp32", precision, lm)
    assert steerlet.generate("A", lm=lm, precision=precision, words=WORDS, max_new_tokens=3)[0].token_ids
    few, many = (low.teacher_force([[0, 5]], given.expand(1, rows, -1)).log_probs[0, 0] for rows in (1, 32))
    torch.testing.assert_close(many, few, atol=0.4, rtol=0)


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize("samples", [1, 12])
def test_a_processor_sees_the_models_own_logits_in_a_lower_precision(models, precision, samples):
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(models["gpt2"]), []
    model.transformer.ln_f.bias.data += 3
    model.lm_head.weight.data -= 1  # As in GPT-2, logits lie near −100, where bf16 steps by 0.5.

    class Watching(transformers.LogitsProcessor):
        def __call__(self, ids, logits):
            seen.append((model(ids).logits[:, -1].detach(), logits.clone()))
            return logits

    lm = steerlet.load_lm(model, tokenizer=transformers.AutoTokenizer.from_pretrained(models["gpt2"]))
    steerlet.generate("Police", lm=lm, precision=precision, guides=Watching(), samples=samples, max_new_tokens=3)
    exact, found = map(torch.cat, zip(*seen, strict=True))
    assert exact.max() < -64
    assert 0 < (found - exact).abs().max() < 0.03 * exact.abs().max()
    assert len(found[0].unique()) > 0.9 * found.shape[1]


def test_int8_holds_less_than_half_of_what_fp32_does(models, tmp_path):
    wide = tiny.causal_model("llama", 400, hidden_size=128, intermediate_size=512)
    folder = tiny.save(tmp_path, wide, transformers.AutoTokenizer.from_pretrained(models["llama"]))
    del wide

    def held(precision):
        def live():
            gc.collect()
            tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
            storages = (x.untyped_storage() for x in tensors if not x.is_mkldnn)  # Packed copies would add to fp32's.
            return sum({one.data_ptr(): one.nbytes() for one in storages}.values())

        before, lm = live(), steerlet.load_lm(folder, device="cpu", precision=precision)
        steerlet.generate("A", lm=lm, max_new_tokens=2)
        return live() - before

    assert 0 < held("int8") < held("fp32") / 2


def test_int8_is_not_compiled(models):
    with pytest.raises(steerlet.UserError, match="not compiled"):
        steerlet.generate("A", lm=models["gpt2"], precision="int8", compile=True)


def test_perplexity_is_in_fp32_unless_asked(models, trained):
    lm = steerlet.load_lm(models["gpt2"], device="cpu")
    small = {"prefixes": 2, "candidates": 2, "analysed_prefixes": 0, "position_prefixes": 0, "device": "cpu"}
    exact = steerlet.evaluate(trained, damage=False, **small)[0]["perplexity"]
    lm.model = lm.model.bfloat16()  # As on a GPU
    assert steerlet.evaluate(trained, damage=False, lm=lm, **small)[0]["perplexity"] == exact
    asked = steerlet.evaluate(trained, damage=False, precision="int8", **small)[0]["perplexity"]
    assert exact != asked == pytest.approx(exact, rel=0.2)


@pytest.mark.cuda
@pytest.mark.parametrize("guides", [{}, {"words": WORDS}])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_on_a_gpu_compiled_steps_write_what_plain_ones_do(models, kind, guides, caplog):
    options = {"lm": models[kind], "device": "cuda", "precision": "fp32", "greedy": True, "max_new_tokens": 4, **guides}
    plain, compiled = (steerlet.generate(PROMPTS, compile=flag, **options) for flag in (False, True))
    assert [sample.token_ids for sample in plain] == [sample.token_ids for sample in compiled]
    assert "could not be captured" not in caplog.text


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
