"""Sampling on an inference server: a stand-in that `transformers` drives, and llama.cpp's where that is installed."""

import json
import shutil
from itertools import count
from pathlib import Path

import engines
import fake_server
import llama_server
import pytest
import tiny
import torch
from jobs import IN_TURN, assert_same_run, checkpoint, slurm, srun
from probes import Keep, callbacks
from values import e_count

import steerlet
from steerlet.cli.doctor import trials
from steerlet.generation.contract import Batch
from steerlet.generation.server_sampler import RemoteSampler
from steerlet.models.settings import Sampling
from steerlet.remote import identity


@pytest.fixture
def server(models, monkeypatch):
    monkeypatch.setattr(identity, "_NEW_TOKENS", 6)
    with fake_server.serving(models["gpt2"]) as found:
        yield found


def generate(server, models, **more):
    return steerlet.generate("The", lm=models["gpt2"], server=server.url, max_new_tokens=4, **more)


def after(requests, fault):
    """A server that goes wrong once it has answered so many."""
    numbers = count()
    return lambda reply: (200, reply) if next(numbers) < requests else fault(reply)


def with_choice(**changes):
    return lambda reply: (200, {**reply, "choices": [{**reply["choices"][0], **changes}]})


def test_a_scorer_chooses_among_the_servers_candidates(server, models):
    (best,) = generate(server, models, scorer=e_count, candidates=8, pick="best", top_k=0)
    asked = server.bodies[-8:]
    assert len({body["seed"] for body in asked}) == 8 and {body["top_k"] for body in asked} == {-1}
    texts = [server.complete(body)["choices"][0]["text"] for body in asked]
    assert best.text in texts and best.text.count("e") == max(text.count("e") for text in texts)
    for refused, told in [({"words": "food"}, "in decoding"), ({"repetition_penalty": 2}, "differ on penalties")]:
        with pytest.raises(steerlet.UserError, match=told):
            generate(server, models, **refused)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda server, models: server.load(models["other_gpt2"]), "runs another model"),
        (lambda server, models: server.load(models["gpt2"], models["roberta"]), "another tokenizer"),
        (lambda server, _: server.forced.update(top_k=3), "does not sample as it is asked"),
        (with_choice(token_ids=[5], finish_reason="length"), "cut a reply at 1 tokens"),
        (with_choice(token_ids=None), "no token ids"),
        (with_choice(logprobs=None), "no log-probabilities"),
        (with_choice(logprobs={"token_logprobs": [None]}), "None as the log-probability"),
        (with_choice(logprobs={"token_logprobs": [2.0]}), "2.0 as the log-probability"),
        (with_choice(text=None), "None as a reply's text"),
        (with_choice(index=1), "out of order"),
        (with_choice(prompt_token_ids=[1, 2]), "out of order"),
        (lambda reply: (200, {**reply, "usage": {"prompt_tokens": 1}}), "changed or cut"),
        (lambda reply: (200, json.dumps(reply).encode()[:40]), "is cut, or is no JSON"),
        (lambda reply: (200, []), "no completion"),
        (lambda reply: (400, {"error": "invalid tokens"}), "may have another tokenizer"),
        (lambda reply: (401, {"error": "no"}), "Set STEERLET_SERVER_KEY"),
    ],
)
def test_a_wrong_server_is_refused_with_the_cause(server, models, change, told):
    if change.__code__.co_argcount == 2:
        change(server, models)
    else:
        server.fault = change
    with pytest.raises(steerlet.UserError, match=told):
        generate(server, models)


@pytest.mark.parametrize("token", [-1, 99999, 5.5, True, "5", None])
def test_an_id_that_the_lm_lacks_is_refused_long_after_the_first_check(server, models, token):
    lm = steerlet.load_lm(models["gpt2"])
    batch = Batch(lm, [[5, 6]], [[(0,)]], 1)
    sampler = RemoteSampler(server.url, lm)
    sampler.decode(batch, Sampling())
    server.fault = with_choice(token_ids=[token])
    with pytest.raises(steerlet.UserError, match=f"gave the token id {token!r}"):
        sampler.decode(batch, Sampling())


def test_only_the_given_address_is_asked_and_only_with_its_own_key(server, models, monkeypatch):
    with fake_server.serving(models["gpt2"]) as other:
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
            monkeypatch.setenv(name, "for-another-service")
        monkeypatch.setenv("STEERLET_SERVER_KEY", "secret")
        server.fault = lambda _: (307, {"error": "secret"}, [("Location", f"{other.url}/completions")])
        with pytest.raises(steerlet.UserError, match="307") as refusal:
            generate(server, models)
        assert not other.bodies and not other.headers and "secret" not in str(refusal.value)
    assert server.headers[0]["Authorization"] == "Bearer secret" and "another" not in str(server.headers[0])
    for address in ("http://me:secret@127.0.0.1/v1", "http://127.0.0.1/v1?key=secret", "127.0.0.1:80"):
        with pytest.raises(steerlet.UserError, match="must be like") as refusal:
            steerlet.generate("The", server=address)
        assert "secret" not in str(refusal.value)


def test_a_run_outlasts_failures_and_saves_when_they_last(train, server, models, tmp_path):
    given = {"negatives.server": server.url, "negatives.patience": 1, "trainer.max_steps": 8, "data.batch_size": 2}
    given.update({"trainer.val_check_interval": 100, "samples.prompts": 0})
    statuses = iter([429, 503, 500])
    server.fault = after(20, lambda reply: (next(statuses, 200), reply))
    train("whole", {**given, **callbacks(Keep={})})
    assert Keep.trainer.lightning_module.is_mapped and "forward" not in vars(Keep.trainer.lightning_module.lm)
    assert server.url not in "".join(x.read_text() for x in Path("whole/export").glob("*.[jm][sd]*"))

    server.fault = after(13 + 4 * 4, lambda reply: (503, {}))
    assert "failed for 1 seconds" in train("run", given, code=2).err
    assert 0 < checkpoint(tmp_path / "run")["global_step"] < 8
    with fake_server.serving(models["gpt2"]) as moved:
        train("run", {**given, "negatives.server": moved.url})
    assert_same_run(tmp_path / "run", tmp_path / "whole")

    def replaced(_):
        server.load(models["other_gpt2"])
        server.fault = lambda reply: (200, reply)
        return 503, {}

    server.fault = after(20, replaced)
    assert "runs another model" in train("other", given, code=2).err


def test_doctor_checks_the_server(cli, settings, server, models, monkeypatch):
    monkeypatch.setattr(trials, "training", lambda *_: "")
    flags = tiny.flags({**settings, "negatives.server": server.url})
    assert "samples as it is asked" in cli("doctor", *flags).out
    server.load(models["other_gpt2"])
    assert "runs another model" in cli("doctor", *flags, code=2).out


def test_all_ranks_stop_and_save_when_one_gets_no_answer(settings, server, tmp_path):
    faults = iter([with_choice(index=1)])
    server.fault = after(2 * 13 + 40, lambda reply: next(faults, lambda x: (200, x))(reply))
    given = {"negatives.server": server.url, "trainer.val_check_interval": 100, "trainer.max_steps": 20}
    said = slurm({**settings, **given, "data.batch_size": 1, "run_dir": "run"}, tmp_path, 2, 2)
    assert "out of order" in said and f"Step {checkpoint(tmp_path / 'run')['global_step']} is saved" in said


SERVED = {"trainer.max_steps": 3, "trainer.val_check_interval": 4, "trainer.accumulate_grad_batches": 2}
SERVED.update({"data.batch_size": 1, "data.validation_examples": 2, "data.test_examples": 2})
SERVED.update({"data.continuation_tokens": 2, "negatives.count": 1})


def test_sigterm_saves_while_the_server_is_down_and_the_resume_is_exact(train, server, tmp_path):
    given = {**SERVED, "negatives.server": server.url, "negatives.patience": 20}
    train("whole", given)

    # With no first step; between a step's two batches; in a validation; and while the table of samples is written
    outages = {
        "No step was taken": {"hook": "on_train_batch_end", "step": 0},
        "Step 1 is saved": {"hook": "on_train_batch_end", "step": 1, "calls": 2},
        "Step 2 is saved": {"hook": "on_validation_start", "step": 2},
        "Step 3 is saved": {"hook": "on_validation_batch_end", "step": 3, "calls": 2},
    }
    for told, outage in outages.items():
        assert told in train("run", {**given, **callbacks(Outage=outage)}, code=143).err
    train("run", given)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_sigterm_to_one_rank_saves_while_another_waits_for_a_server_that_hangs(settings, server, tmp_path):
    given = {**settings, **SERVED, "negatives.server": server.url, "negatives.patience": 1000, "samples.prompts": 0}
    outage = callbacks(Outage={"hook": "on_train_batch_end", "step": 1, "calls": 2, "rank": 1, "hangs": True})
    assert "Step 1 is saved" in slurm({**given, **outage, "run_dir": "run"}, tmp_path, 2, 143)
    runs = [["train", "--config=ddp", *tiny.flags({**given, "run_dir": name})] for name in ("run", "whole")]
    srun([json.dumps(runs)], tmp_path, 2, 0, script=IN_TURN)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_an_adapter_learns_its_reward_from_the_plain_lm_on_a_server(cli, server, models, corpus):
    given = {"model.lm": models["gpt2"], "model.reward": "values:e_count", "data.source": corpus, "run_dir": "run"}
    given.update({"rollouts.tokens": 2, "rollouts.server": server.url, "model.keep_kl": "null", "model.kl": "null"})
    given.update({"data.prompt_tokens": 2, "data.batch_size": 8, "trainer.max_steps": 8, "model.lr": 0.05})
    cli("train", "--config=value", "--config=smoke", *tiny.flags({**given, "trainer.accelerator": "cpu"}))
    assert sum(body["max_tokens"] == 2 for body in server.bodies) >= 8 * 8 * 4
    texts = (steerlet.generate(tiny.SUBJECTS, guides=f"run:{x}", samples=50, max_new_tokens=2) for x in (0, 1))
    plain, learned = (sum(sample.text.count("e") for sample in samples) for samples in texts)
    assert learned > 1.2 * plain


@pytest.mark.skipif(not shutil.which(llama_server.PROGRAM), reason="it needs llama.cpp")
def test_llama_cpp_gives_plain_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_NEW_TOKENS", 2)  # A random LM soon writes bytes that are not UTF-8.
    lm, other = (engines.tiny_lm(tmp_path / name, name, True) for name in ("llama", "qwen3"))
    base = engines.write_gguf(lm.model, lm.tokens.tokenizer, tmp_path / "base.gguf")
    with llama_server.serving(base, "--ctx-size", 1024, "--parallel", 4) as server:
        batch = Batch(lm, [[70, 80]], [[(copy,) for copy in range(400)]], 1)
        drawn = torch.tensor(RemoteSampler(server.url, lm, 2).decode(batch, Sampling())).flatten()
        with pytest.raises(steerlet.UserError, match="runs another model"):
            RemoteSampler(server.url, other, 2).decode(batch, Sampling())
    p = lm.logits_before([70, 80], [0])[0].softmax(-1)
    is_likely = p >= p.topk(40).values[-1]  # Its default sampler draws no others.
    is_ascii = torch.tensor([lm.tokens.decode([token]).isascii() for token in range(len(p))])
    wanted = float(p[is_likely & is_ascii].sum() / p[is_ascii].sum())
    assert is_likely[drawn[is_ascii[drawn]]].float().mean() == pytest.approx(wanted, abs=0.09)
