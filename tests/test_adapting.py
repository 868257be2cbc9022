"""Generating under an adapter gives what a stock model gives whose weights hold the change."""

import copy
import gc
import weakref

import families
import pytest
import tiny
import torch
from test_batching import assert_as_alone, family
from test_engine import assert_matches_stock
from test_steering import PROMPTS, WORDS, greedy_distributions
from torch._dynamo.testing import CompileCounterWithBackend
from transformers.pytorch_utils import Conv1D
from values import guided_logits, random_value, random_vector

import steerlet
from steerlet.guides.adapter import Adapter, AdapterSpec
from steerlet.lm import graphs
from steerlet.lm.forward import Forward
from steerlet.lm.frozen import FrozenLM, sharing_weights
from steerlet.lm.low_rank import residual_maps, shape_of, stores_transposed
from steerlet.lm.variants import in_precision

PROMPT = [5, 9]
TOKENS = [2, 7, 7]


def random_adapter(lm, names=None, rank=2, seed=0):
    names = names or residual_maps(lm.model, 0) + residual_maps(lm.model, 1)
    modules = {name: list(shape_of(lm.model.get_submodule(name))) for name in names}
    spec = AdapterSpec(lm.name, lm.fingerprint, modules, rank, stores_transposed(lm.model), [])
    network = Adapter.build(spec)
    draw = torch.Generator().manual_seed(seed)
    for factor in network.parameters():
        factor.data.normal_(std=0.3, generator=draw)
    return Adapter(network, spec)


def folded(lm, *weighted):
    """A copy of the LM's model, in fp32, with each adapter added to its weights."""
    model = copy.deepcopy(sharing_weights(lm.model)).float()
    for adapter, weight in weighted:
        for name, (down, up) in adapter.network.changes.items():
            module = model.get_submodule(name)
            change = weight * up.detach() @ down.detach().T
            module.weight += change.T if isinstance(module, Conv1D) else change
    return model


def stock_logits(model):
    return model(torch.tensor([[0, *PROMPT, *TOKENS]])).logits[0, len(PROMPT) :]


@pytest.mark.parametrize("name", ["gpt2", "llama", "opt", "bloom", "qwen3_5_text", "mamba", "openai-gpt"])
def test_every_path_through_the_lm_holds_the_changes(models, name, monkeypatch):
    lm = family(models, name)
    maps = [key for key, module in lm.model.base_model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    # Mamba reads the weights of dt_proj without calling it.
    adapter = random_adapter(lm, [f"{lm.model.base_model_prefix}.{key}" for key in maps if "dt_proj" not in key])
    stock = folded(lm, (adapter, 0.2))
    prefill = lm.prefill
    monkeypatch.setattr(lm, "prefill", lambda contexts: prefill(contexts, changes=adapter.network.times(0.2)))
    assert_matches_stock(lm, stock, atol=1e-3)


def test_adapters_add_up_and_leave_the_lm_as_it_was(models):
    lm = family(models, "gpt2")
    plain = stock_logits(folded(lm))
    weighted = [(random_adapter(lm), 0.5), (random_adapter(lm, residual_maps(lm.model, 1), rank=3, seed=1), -1.0)]
    wanted = stock_logits(folded(lm, *weighted))
    torch.testing.assert_close(guided_logits(lm, weighted, PROMPT, TOKENS), wanted, atol=1e-3, rtol=0)
    torch.testing.assert_close(stock_logits(lm.model), plain, atol=1e-4, rtol=0)
    torch.testing.assert_close(guided_logits(lm, None, PROMPT, TOKENS), plain, atol=1e-4, rtol=0)
    assert (wanted - plain).abs().max() > 0.1


def test_an_adapter_on_a_map_that_the_lm_lacks_is_refused(models):
    lm = family(models, "gpt2")
    spec = AdapterSpec(lm.name, lm.fingerprint, {"experts.base_layer": [4, 4]}, 2, False, [])
    with pytest.raises(steerlet.UserError, match="no linear map"):
        steerlet.generate("A", lm=lm, guides=Adapter(Adapter.build(spec), spec), max_new_tokens=2)


@pytest.mark.parametrize("other", ["pplm", "vector", "value"])
def test_another_guide_steers_the_adapted_lm(models, other):
    lm = family(models, "llama")
    adapter = random_adapter(lm)
    stock = FrozenLM(folded(lm, (adapter, 1.0)), lm.tokens, "folded")
    stock.fingerprint = lm.fingerprint  # So that it takes the same guides
    guides = {"pplm": [], "vector": [random_vector(lm)], "value": [random_value(lm)]}[other]
    options = {"words": WORDS} if other == "pplm" else {}
    found = greedy_distributions(lm, PROMPTS, 3, guides=[adapter, *guides], **options)
    wanted = greedy_distributions(stock, PROMPTS, 3, guides=guides, **options)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_a_lower_precision_keeps_the_adapters_effect(models, precision):
    lm = family(models, "llama")
    adapter = random_adapter(lm)
    wanted = stock_logits(folded(lm, (adapter, 1.0)))
    effect = wanted - stock_logits(folded(lm))
    found = guided_logits(in_precision(lm, precision), adapter, PROMPT, TOKENS)
    assert (found - wanted).norm() < 0.1 * effect.norm()


def test_each_step_of_training_samples_with_its_own_weights_and_keeps_nothing(models):
    lm = family(models, "gpt2")
    first = random_adapter(lm)
    for _ in range(2):
        with torch.no_grad():
            first.network.ups[0] += 0.3
        adapter = Adapter(first.network, first.spec)
        with lm.running():
            state = adapter.steer(steerlet.Batch(lm, [[0, *PROMPT]], [[()]], 1), lambda x: x.prefill().branch(1, 1))
        wanted = stock_logits(folded(lm, (adapter, 1.0)))[:1]
        torch.testing.assert_close(state.logits(), wanted, atol=1e-3, rtol=0)

    name = first.network.names[0]
    factor = weakref.ref(state.forward.terms[name][0].up)
    del state
    gc.collect()
    assert factor() is None
    assert len(lm.model.get_submodule(name)._forward_hooks) == 1


def test_a_step_that_was_compiled_without_the_adapter_does_not_drop_it(models, monkeypatch):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(Forward.__call__, backend=counter, fullgraph=True)
    monkeypatch.setattr(graphs, "_compiled", lambda: compiled)
    lm = family(models, "llama")
    adapter = random_adapter(lm)
    guided_logits(in_precision(lm, None, compile=True), None, PROMPT, TOKENS)
    for weight in (1.0, -0.5):
        found = guided_logits(in_precision(lm, None, compile=True), (adapter, weight), PROMPT, TOKENS)
        torch.testing.assert_close(found, stock_logits(folded(lm, (adapter, weight))), atol=1e-3, rtol=0)
    assert counter.frame_count == 2  # Another weight needs no new code.


@pytest.mark.parametrize("name", ["gpt2", "llama", "opt", "qwen3_5_text"])
def test_requests_with_any_weights_of_adapters_share_a_pass(models, name, monkeypatch):
    lm = family(models, name)
    adapter = random_adapter(lm)
    other = random_adapter(lm, residual_maps(lm.model, 1), rank=3, seed=1)
    rows = []
    read = Forward._read
    monkeypatch.setattr(Forward, "_read", lambda *given: rows.append(len(given[2])) or read(*given))
    requests = [
        {"guides": (adapter, 1.0)},
        {},
        {"guides": (adapter, -0.5), "samples": 3},
        {"guides": (adapter, 0.0)},
        {"guides": [adapter, other, random_vector(lm)]},
    ]
    assert_as_alone(lm, requests)
    assert max(rows) == 7


@pytest.mark.cuda
def test_a_graph_replays_the_adapter(request, caplog, monkeypatch):
    device = "sim" if request.config.getoption("--simulated") else "cuda"
    tokenizer = tiny.byte_tokenizer([tiny.END], bos_token=tiny.END, eos_token=tiny.END)
    on_cpu = steerlet.load_lm(families.build("qwen3", len(tokenizer)), tokenizer=tokenizer)
    on_device = steerlet.load_lm(families.build("qwen3", len(tokenizer)).to(device), tokenizer=tokenizer)
    adapter = random_adapter(on_cpu)
    captures = []
    captured = graphs._captured
    monkeypatch.setattr(graphs, "_captured", lambda *given: captures.append(1) or captured(*given))

    options = {"samples": 2, "max_new_tokens": 7}
    for weight in (1.0, -0.5):
        wanted = steerlet.generate(
            "A", lm=FrozenLM(folded(on_cpu, (adapter, weight)), on_cpu.tokens, "folded"), **options
        )
        found = steerlet.generate("A", lm=on_device, guides=(adapter, weight), **options)
        assert [sample.token_ids for sample in found] == [sample.token_ids for sample in wanted]
    assert len(captures) >= 2
    assert "could not be captured" not in caplog.text
