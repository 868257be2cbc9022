"""Every path through the LM gives the logits of a plain, uncached pass of stock transformers."""

import copy

import families
import peft
import pytest
import tiny
import torch

import steerlet
from steerlet.generation.loop import decode
from steerlet.lm import linear
from steerlet.lm.frozen import FrozenLM
from steerlet.models.settings import Sampling
from steerlet.tokenization.tokens import Tokens

CONTEXTS = [[0, 5, 9, 2, 7, 7, 3], [0], [0, 8, 4], [0, 1, 6]]
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 2.0, "original_max_position_embeddings": 48}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
_EXPERTS = {"moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
_LATENT = dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
# Beside those of test_families.py
MODELS = [
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "rope_parameters": YARN}),
    ("llama", {"rope_parameters": DYNAMIC}),
    ("gemma2", {"num_key_value_heads": 2, "head_dim": 8, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1}),
    ("deepseek_v3", {**_EXPERTS, **_LATENT, "num_key_value_heads": 4}),
    ("roberta", {"is_decoder": True, "pad_token_id": 55, "max_position_embeddings": 96}),
    ("rwkv", {}),
]


@pytest.fixture(scope="module")
def tokens(models):
    return Tokens.load(models["gpt2"])


def assert_matches_stock(lm, stock, atol=1e-4):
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
                torch.testing.assert_close(branches.logits().cpu(), logits[:, position], atol=atol, rtol=0)
                branches.step(rows[:, position].to(lm.device))

        # Rows repeat, then leave, and a whole context leaves.
        branches, kept = prefill.branch(3, 5), torch.arange(12)
        for position, chosen in enumerate([[0, 0, 2, 3, 4, 4, 8, 7, 6, 9, 9, 9], [1, 2, 6, 8, 11], [0, 4]]):
            branches.logits()
            kept = kept[chosen]
            branches.select(torch.tensor(chosen, device=lm.device))
            branches.step(rows[kept, position].to(lm.device))
            torch.testing.assert_close(branches.logits().cpu(), logits[kept, position + 1], atol=atol, rtol=1e-4)

    reading = lm.teacher_force(CONTEXTS, continuations.to(lm.device))
    next_token = torch.distributions.Categorical(logits=logits)
    expected = [
        torch.stack([one.hidden_states[-1][0, -5:] for one in passes]),
        next_token.log_prob(rows),
        next_token.entropy(),
    ]
    found = [part.flatten(0, 1).cpu() for part in (reading.states, reading.log_probs, reading.entropies)]
    torch.testing.assert_close(found, expected, atol=atol, rtol=1e-4)


def assert_runs_as_it_is(model, tokens):
    model.set_attn_implementation("eager")
    assert_matches_stock(FrozenLM(copy.deepcopy(model), tokens, "tiny"), model)


@pytest.mark.parametrize(("kind", "changes"), MODELS)
def test_logits_equal_stock_for_contexts_of_unequal_length(tokens, kind, changes):
    assert_runs_as_it_is(tiny.causal_model(kind, 60, **changes), tokens)


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text"])
def test_an_adapter_and_a_hook_take_the_same_path(tokens, name):
    model = families.build(name, 50)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: -output)
    assert_runs_as_it_is(model.eval(), tokens)


@pytest.mark.parametrize("name", [name for name in families.FAMILIES if name != "openai-gpt"])
def test_unequal_prompts_take_as_many_passes_as_one_and_each_is_read_once(tokens, name):
    model, shapes = families.build(name, 50), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape))
    contexts = [list(range(1, length + 1)) for length in range(1, 17)]
    decode(steerlet.Batch(FrozenLM(model, tokens, name), contexts, [[(0,), (1,)]] * 16, 3), Sampling())
    assert shapes == [(16, 16), (32, 1), (32, 1)]


@pytest.mark.parametrize("pack", [None, "fbgemm", "mkl", "onednn"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_every_kind_of_product_gives_the_stock_logits(tokens, monkeypatch, kind, pack):
    product = pack and getattr(linear, pack)
    if pack and not linear.works(product):
        pytest.skip("not in this build of torch")
    monkeypatch.setattr(linear, "_quickest", product or (lambda w, b: lambda x: torch.nn.functional.linear(x, w, b)))
    assert_runs_as_it_is(tiny.causal_model(kind, 50).bfloat16().float(), tokens)


@pytest.mark.parametrize("value", [1e5, 1 + 2**-12])
def test_a_weight_that_fp16_cannot_hold_stays_whole(value):
    assert linear.FrozenLinear(torch.full((256, 256), value))(torch.ones(1, 256))[0, 0] == 256 * value


@pytest.mark.parametrize("size", [0, 1e-3, 1e4])
def test_the_norm_for_a_cpu_is_torchs_with_its_gradient(size):
    weight = torch.linspace(-1, 2, 24)
    states = (size * torch.randn(3, 24, generator=torch.Generator().manual_seed(0))).requires_grad_()
    ours = linear.FrozenRMSNorm(weight, 1e-5)(states)
    torchs = torch.rms_norm(states, [24], weight, 1e-5)
    torch.testing.assert_close(ours, torchs)
    our_gradient, torchs_gradient = (torch.autograd.grad(output.sum(), states)[0] for output in (ours, torchs))
    torch.testing.assert_close(our_gradient, torchs_gradient, atol=1e-5 * torchs_gradient.abs().max(), rtol=0)


def test_a_product_that_fails_or_errs_is_not_trusted():
    assert not linear.works(lambda weight, bias: weight.missing)
    assert not linear.works(lambda weight, bias: lambda x: x @ weight.T)


def test_a_trainers_autocast_does_not_reach_the_lm(models):
    lm = steerlet.load_lm(models["gpt2"], device="cpu")
    plain = lm.teacher_force(CONTEXTS[:1], torch.tensor([[[1, 2, 3]]])).log_probs
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(lm.teacher_force(CONTEXTS[:1], torch.tensor([[[1, 2, 3]]])).log_probs, plain)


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
