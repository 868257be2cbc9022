"""Every path through the LM gives the logits of a plain, uncached pass of stock transformers."""

import pytest
import tiny
import torch

import steerlet
from steerlet.generation.loop import decode
from steerlet.lm import packed
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.linear import FrozenLinear
from steerlet.lm.settings import Sampling
from steerlet.lm.tokens import Tokens

CONTEXTS = [[0, 5, 9, 2, 7, 7, 3], [0], [0, 8, 4], [0, 1, 6]]
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 2.0, "original_max_position_embeddings": 48}
# kind, changes to its config, whether the fused back end applies
MODELS = [
    ("gpt2", {}, True),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}, True),
    ("llama", {}, True),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "rope_parameters": YARN}, True),
    ("qwen2", {}, True),
    ("mistral", {"sliding_window": None}, True),
    ("mistral", {"sliding_window": 4}, False),
    ("gpt_neox", {}, False),
    ("bloom", {}, False),
    ("mamba", {"state_size": 4}, False),
    ("openai-gpt", {}, False),
]


@pytest.fixture(scope="module")
def tokens(models):
    return Tokens.load(models["gpt2"])


def assert_matches_stock(lm, stock, atol=2e-4):
    continuations = torch.randint(50, (len(CONTEXTS), 3, 5), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        passes = [
            stock(torch.tensor([context + row]), output_hidden_states=True, use_cache=False)
            for context, rows in zip(CONTEXTS, continuations.tolist(), strict=True)
            for row in rows
        ]
    logits = torch.stack([one.logits[0, -6:-1] for one in passes])
    rows = continuations.flatten(0, 1)
    prefill = lm.prefill(CONTEXTS)
    with lm.running():
        for _ in range(2):  # A second branching must find the prefill as it was.
            branches = prefill.branch(3, 5)
            for position in range(5):
                torch.testing.assert_close(branches.logits().cpu(), logits[:, position], atol=atol, rtol=1e-4)
                branches.step(rows[:, position].to(lm.device))

        # Rows repeat, then leave, and a whole context leaves.
        branches, kept = prefill.branch(3, 5), torch.arange(12)
        for position, chosen in enumerate([[0, 0, 2, 3, 4, 4, 8, 7, 6, 9, 9, 9], [1, 2, 6, 8, 11], [0, 4]]):
            branches.logits()
            kept = kept[chosen]
            branches.select(torch.tensor(chosen, device=lm.device))
            branches.step(rows[kept, position].to(lm.device))
            torch.testing.assert_close(branches.logits().cpu(), logits[kept, position + 1], atol=atol, rtol=1e-4)

    reading = lm.read(CONTEXTS, continuations.to(lm.device))
    next_token = torch.distributions.Categorical(logits=logits)
    expected = [
        torch.stack([one.hidden_states[-1][0, -5:] for one in passes]),
        next_token.log_prob(rows),
        next_token.entropy(),
    ]
    found = [part.flatten(0, 1).cpu() for part in (reading.states, reading.log_probs, reading.entropies)]
    torch.testing.assert_close(found, expected, atol=atol, rtol=1e-4)


@pytest.mark.parametrize(("kind", "changes", "is_fused"), MODELS)
def test_logits_equal_stock_for_contexts_of_unequal_length(tokens, kind, changes, is_fused):
    model = tiny.causal_model(kind, 50, **changes)
    lm = FrozenLM(model, tokens, kind)
    assert lm.is_fused == is_fused
    assert_matches_stock(lm, model)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_transformers_back_end_equals_stock(tokens, kind):
    model = tiny.causal_model(kind, 50)
    assert_matches_stock(FrozenLM(model, tokens, kind, fused=False), model)


def test_the_transformers_back_end_uses_its_cache(tokens):
    model, lengths = tiny.causal_model("gpt_neox", 50), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: lengths.append(ids[0].shape))
    lm = FrozenLM(model, tokens, "neox")
    decode(steerlet.Batch(lm, [[0, 1, 2]], [[(0,), (1,)]], 3), Sampling())
    assert lengths == [(1, 3), (2, 1), (2, 1)]


@pytest.mark.parametrize("product", [FrozenLinear, packed.OneDnnLinear, packed.MklLinear])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_every_kind_of_product_gives_the_stock_logits(tokens, monkeypatch, kind, product):
    if not getattr(torch.backends, "mkl" if product is packed.MklLinear else "mkldnn").is_available():
        pytest.skip("not in this build of torch")
    assert packed.works(product)
    monkeypatch.setattr(packed, "quickest_kind", lambda: product)
    model = tiny.causal_model(kind, 50)
    assert_matches_stock(FrozenLM(model, tokens, kind), model)


@pytest.mark.parametrize(
    "fault", [lambda self, x: self.missing, lambda self, x: x @ self.plain.T], ids=["fails", "errs"]
)
def test_plain_products_serve_where_packing_does_not_work(monkeypatch, fault):
    for product in (packed.OneDnnLinear, packed.MklLinear):
        monkeypatch.setattr(product, "product", fault)
    assert packed.quickest_kind.__wrapped__() is FrozenLinear


def test_a_trainers_autocast_does_not_reach_the_lm(models):
    lm = steerlet.load_lm(models["gpt2"], device="cpu")
    plain = lm.read(CONTEXTS[:1], torch.tensor([[[1, 2, 3]]])).log_probs
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(lm.read(CONTEXTS[:1], torch.tensor([[[1, 2, 3]]])).log_probs, plain)


def test_a_model_stored_in_bf16_runs_in_fp32_on_the_cpu_under_one_fingerprint(models):
    lm = steerlet.load_lm(models["llama"], device="cpu")
    assert lm.model.dtype == torch.float32
    assert FrozenLM(lm.model.bfloat16(), lm.tokens, "").fingerprint == lm.fingerprint
    assert steerlet.load_lm(models["gpt2"]).fingerprint != steerlet.load_lm(models["other_gpt2"]).fingerprint


def test_text_that_spells_a_special_token_stays_text(tokens):
    text = f"before {tiny.END} after"
    (ids,) = tokens.encode([text])
    assert tokens.eos not in ids
    assert tokens.decode(ids) == text


def test_a_continuation_keeps_the_space_that_joins_it(models):
    assert Tokens.load(models["letters"]).decode([2, 3], after=[1]) == " b c"


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt_neox"])
def test_on_a_gpu_logits_are_near_those_of_fp32(tokens, kind):
    lm = FrozenLM(tiny.causal_model(kind, 50), tokens, kind)
    lm.to(torch.device("cuda", 0))
    assert_matches_stock(lm, tiny.causal_model(kind, 50), atol=0.3)
