"""Each loss of an adapter's training step, and its gradient, against the formula on a stock `transformers` model."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch import Trainer

from steerlet.callbacks.sampler import Sampler, ScoredReply
from steerlet.generation.prompts import Prompt, conversation, in_chat
from steerlet.guides.voice.requests import Requests
from steerlet.lightning_modules.distil import DistilModule
from steerlet.lightning_modules.objectives.margin import Fork, fork_of
from steerlet.lightning_modules.policy import PolicyModule
from steerlet.lightning_modules.value import ValueModule
from steerlet.lightning_modules.voice import VoiceModule
from steerlet.lm.low_rank import changed
from steerlet.lm.replies import Reply


def ready(module, is_chat=False):
    """The module under a trainer, with a random adapter in place of the one that changes nothing."""
    module.trainer = Trainer(accelerator="cpu", callbacks=[Sampler()], logger=False, enable_checkpointing=False)
    module.set_task(chat=is_chat)
    draw = torch.Generator().manual_seed(0)
    for up in module.network.ups:
        up.data = 0.1 * torch.randn(up.shape, generator=draw)
    return module


def log_probs(module, replies, weight):
    """[tokens, vocabulary] along the replies, under the adapter at that weight."""
    model = transformers.AutoModelForCausalLM.from_pretrained(module.lm.name, dtype=torch.float32)
    with changed(model, module.network.times(weight)):
        logits = [model(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1] for context, ids in replies]
    return torch.cat(logits).log_softmax(-1)


def token_log_probs(module, reply):
    return log_probs(module, [reply], 1)[range(len(reply.ids)), reply.ids]


def mean_kl(log_first, log_second):
    return F.kl_div(log_second, log_first, log_target=True, reduction="batchmean")


def gradient(module, loss):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(module.network.ups))])


def assert_same_gradient(module, loss, wanted):
    wanted_gradient = gradient(module, wanted)
    assert (gradient(module, loss) - wanted_gradient).norm() < 1e-3 * wanted_gradient.norm()


@pytest.mark.parametrize("has_negatives", [False, True], ids=["likelihood", "nce"])
def test_a_voice_learns_by_likelihood_and_by_nce(models, has_negatives):
    module = ready(VoiceModule(lm=models["gpt2"], keep_kl=None))
    module.requests = Requests(module.tokens, is_chat=False)
    module.sampled_pieces = []
    context, *texts = module.tokens.encode(["the mayor", " denied the old court", " praised a mill"])
    real, negative = (Reply(context, ids) for ids in texts)
    real_log_r, negative_log_r = -30.0, -10.0

    samples = [ScoredReply(real, [real_log_r])]
    wanted = -token_log_probs(module, real).mean()
    if has_negatives:
        samples.append(ScoredReply(negative, [negative_log_r]))
        real_score = token_log_probs(module, real).sum() - real_log_r
        negative_score = token_log_probs(module, negative).sum() - negative_log_r
        logits = 0.05 * torch.stack([real_score, negative_score])
        wanted = wanted + F.binary_cross_entropy_with_logits(logits, torch.tensor([1.0, 0.0]), reduction="sum")

    loss = module.training_step({"samples": [samples]}, 0)["loss"]
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-4)
    assert_same_gradient(module, loss, wanted)


def test_a_student_learns_by_its_kl_from_the_lm_under_a_system_prompt(models):
    module = ready(DistilModule(lm=models["chat"], system="Be brief", keep_kl=None), is_chat=True)
    plain, instructed = (in_chat(module.tokens, conversation("Hi", system)) for system in (None, "Be brief"))
    reply = Reply(plain.ids, [20, 21, 22])
    teacher = log_probs(module, [Reply(instructed.ids, reply.ids)], 0).detach()
    wanted = mean_kl(teacher, log_probs(module, [reply], 1))

    loss = module.training_step({"prompts": [plain], "samples": [[ScoredReply(reply)]]}, 0)["loss"]
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-3)
    assert_same_gradient(module, loss, wanted)


@pytest.mark.parametrize("keep_kl", [None, 0.03], ids=["score", "anchor"])
def test_a_value_guide_learns_by_its_advantages_its_kl_and_the_anchors(models, keep_kl, monkeypatch):
    monkeypatch.setattr("steerlet.calibration.anchor._TOP_TOKENS", 10**6)  # The anchor's KL is then the whole one.
    module = ready(ValueModule(lm=models["gpt2"], reward="values:e_count", kl=None, keep_kl=keep_kl))
    replies = [Reply([5, 6], [20, 21]), Reply([5, 6], [22])]
    samples = [ScoredReply(replies[0], [2.0, 1.0, 0.5]), ScoredReply(replies[1], [1.0, -1.0])]
    advantages = torch.tensor([1.0, 0.5, -1.0])

    log_q = log_probs(module, replies, 1)
    wanted = mean_kl(log_q, log_probs(module, replies, 0).detach())
    wanted = wanted - (advantages * log_q[range(3), [20, 21, 22]]).mean()
    if keep_kl:
        anchored = [row.reply for row in module.anchor_replies(0, 1)]
        wanted = wanted + mean_kl(log_probs(module, anchored, 0).detach(), log_probs(module, anchored, 1))

    batch = {"prompts": [Prompt("", [5, 6])], "samples": [samples]}
    assert_same_gradient(module, module.training_step(batch, 0)["loss"], wanted)


def test_a_policy_learns_a_reply_by_its_weighted_tokens_and_is_held_to_the_lm_elsewhere(models, tmp_path):
    (tmp_path / "rules.yaml").write_text("rules: [{do: Be brief, check: {max_words: 9}}]")
    module = ready(PolicyModule(lm=models["chat"], policy=str(tmp_path / "rules.yaml"), keep_kl=None), is_chat=True)
    limited, free, unchanged = (Reply([5, 6], [20 + number, 24, 25]) for number in range(3))

    wanted = -token_log_probs(module, limited) @ torch.tensor([8.0, 1.0, 5.0])
    wanted = wanted - token_log_probs(module, free) @ torch.tensor([8.0, 1.0, 1.0])
    log_p = log_probs(module, [unchanged], 0).detach()
    kl = F.kl_div(log_probs(module, [unchanged], 1), log_p, log_target=True, reduction="none").sum(-1)
    wanted = (wanted + kl @ torch.tensor([8.0, 4.0, 4.0])) / 9

    batch = {"is_taught": [True, True, False], "must_be_short": [True, False, False]}
    batch["samples"] = [[ScoredReply(reply)] for reply in (limited, free, unchanged)]
    assert_same_gradient(module, module.training_step(batch, 0)["loss"], wanted)


def test_a_policy_pushes_the_choice_of_a_say_away_from_even_odds(models, tmp_path):
    (tmp_path / "rules.yaml").write_text("rules: [{do: Be brief}]")
    module = ready(PolicyModule(lm=models["chat"], policy=str(tmp_path / "rules.yaml"), keep_kl=None), is_chat=True)
    module.objective.forks = [Fork(say=[20, 21, 22], place=1)]
    says = Reply([5, 6], [20, 21, 22, 1])
    turns_off = Reply([5, 7], [20, 24, 1])
    never_gets_there = Reply([5, 8], [23, 24, 1])
    turns_off_later = Reply([5, 9], [20, 21, 1])
    replies = [says, turns_off, never_gets_there, turns_off_later]

    wanted = 0
    for reply in replies:
        nats = -token_log_probs(module, reply)
        wanted = wanted + nats.sum() + 7 * nats[0]
    for reply, sign in [(says, 1), (turns_off, -1)]:
        log_odds = log_probs(module, [reply], 1)[1, 21].double().exp().logit()
        wanted = wanted + 3 * F.relu(10 - sign * log_odds) ** 2 / 20

    batch = {"is_taught": [True] * 4, "must_be_short": [False] * 4}
    batch["samples"] = [[ScoredReply(reply)] for reply in replies]
    assert_same_gradient(module, module.training_step(batch, 0)["loss"], wanted / 13)


def test_a_say_is_decided_after_any_opening_that_other_replies_need():
    others = [[7, 8]] * 90 + [[1, 5]] * 9 + [[2, 3]]
    assert fork_of([2, 3, 4], others).place == 0
    assert fork_of([1, 2, 3], others).place == 1
    assert fork_of([7, 8], others) is None
