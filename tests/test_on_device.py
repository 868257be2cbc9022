"""Every recipe, guide and evaluation away from the CPU: on a CUDA GPU, or with --simulated on simulated.py's device."""

import os

import families
import pytest
import tiny
import torch
from jobs import checkpoint, free_port
from launches import per_step
from probes import callbacks
from test_adapting import test_a_graph_replays_the_adapter  # noqa: F401
from test_batching import assert_as_alone
from test_steering import PROMPTS, WORDS, sine_head
from values import e_count

import steerlet
from steerlet import Pplm
from steerlet.callbacks.checkpoint_files import load_checkpoint
from steerlet.callbacks.shards import read_shards
from steerlet.cli.main import run
from steerlet.lm import graphs, loading
from steerlet.models import devices

pytestmark = pytest.mark.cuda

WINDOWS = {"data.prefix_tokens": 8, "data.continuation_tokens": 4, "negatives.overlap": True, "samples.prompts": 1}
PIECES = {"data.max_tokens": 24}
ROLLOUTS = {"rollouts.tokens": 2, "data.prompt_tokens": 8, "samples.prompts": 0, "model.kl": 0.01}
REPLIES = {"negatives.tokens": 2, "samples.prompts": 0, **tiny.QUICK_VOICE}
STUDENT = {"rollouts.tokens": 2, "rollouts.count": 2, "samples.prompts": 0}
# By the name of the run: its recipe and settings. Names in braces are other runs and models.
RUNS = {
    "energy": ("energy", {**WINDOWS, "model.encoder": "{roberta}", "samples.candidates": 2}),
    "causal": ("energy", {**WINDOWS, "model.network": "causal", "model.every_prefix": True, "samples.prompts": 0}),
    "light": ("energy", {**WINDOWS, "model.network": "light", "model.lm": "{llama}", "samples.prompts": 0}),
    "head": ("attribute", {**PIECES, "data.source": "null", "model.class_weights": "balanced"}),
    "lm": ("language_model", {**PIECES, "model.gradient_checkpointing": True}),
    "sharded lora": ("language_model", {**PIECES, "model.lora_rank": 2, "trainer.strategy": "fsdp"}),
    "shared lora": ("energy", {**WINDOWS, "model.network": "causal", "model.lora_rank": 2, "samples.prompts": 0}),
    "residual": ("residual_lm", PIECES),
    "encoder": ("bridge_encoder", PIECES),
    "implicit": ("bridge_encoder", {**PIECES, "model.objective": "implicit"}),
    "vae": ("bridge_encoder", {**PIECES, "model.objective": "vae"}),
    "decoder": ("bridge_decoder", {**PIECES, "model.encoder": "{encoder}"}),
    "lora": ("bridge_decoder", {**PIECES, "model.conditioning": "section", "model.lora_rank": 2}),
    "value": ("value", {**ROLLOUTS, "model.reward": "{head}:positive", "model.against": "{causal}"}),
    "vector": ("vector", {"data.source": "{labelled}", "data.max_tokens": 2, "model.kl": 0.01, "samples.prompts": 0}),
    "voice": ("voice", {**PIECES, **REPLIES, "data.source": "{prose}", "negatives.plain_steps": 2}),
    "distil": ("distil", {**STUDENT, "model.guides": "[{head}:positive]"}),
    "policy": (
        "policy",
        {"model.lm": "{chat}", "model.policy": "{rules}", "data.source": "{written}", "data.test_examples": 0},
    ),
    "distilled energy": ("distil", {**STUDENT, "model.guides": "[{causal}]", "model.teacher": "{{candidates: 2}}"}),
    "sharded student": ("distil", {**STUDENT, "model.guides": "[{causal}]", "trainer.strategy": "fsdp"}),
    "capped value": (
        "value",
        {**ROLLOUTS, "model.lm": "{gemma2}", "model.kl": "null", "model.reward": "{head}:positive"},
    ),
}


@pytest.fixture(scope="module")
def device(request):
    return "sim" if request.config.getoption("--simulated") else "cuda"


class Runs:
    """One rank under DDP, so that every collective is made. A run is trained when it is first asked for."""

    def __init__(self, root, device, models, source):
        self.root, self.device, self.models, self.source = root, device, models, source

    def train(self, name, folder, changes=None):
        recipe, own = RUNS[name]
        given = {"model.lm": "{gpt2}", "data.source": self.source, "model.lr": 0.01, "run_dir": folder, **own}
        given.update({"trainer.accelerator": self.device, "trainer.devices": 1, "trainer.precision": "bf16-mixed"})
        given.update({"trainer.deterministic": True, "trainer.max_steps": 3, "trainer.val_check_interval": 2})
        flags = [flag.format_map(self) for flag in tiny.flags(given)] + tiny.flags(changes or {})
        before = dict(os.environ)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), GLOO_SOCKET_IFNAME="lo")
        try:
            return run(["train", "--config", recipe, "--config=smoke", "--config=ddp", *flags])
        finally:
            os.environ.clear()
            os.environ.update(before)
            torch.use_deterministic_algorithms(False)
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()

    def __getitem__(self, name):
        if name in self.models:
            return self.models[name]
        if not (self.root / name).exists():
            assert self.train(name, self.root / name) == 0
        return str(self.root / name)


@pytest.fixture(scope="module")
def runs(device, models, tmp_path_factory):
    root = tmp_path_factory.mktemp("on_device")
    for split, count in {"train": 16, "validation": 4, "test": 4}.items():
        (root / "data").mkdir(exist_ok=True)
        tiny.write_rows(root / "data" / f"{split}.jsonl", [{"sections": row} for row in tiny.sectioned(count, count)])
    tokenizer = steerlet.load_lm(models["gpt2"], device="cpu").tokens.tokenizer
    more = {name: tiny.save(root / name, families.build(name, len(tokenizer)), tokenizer) for name in FAMILIES}
    more["labelled"] = tiny.write_labelled(root / "labelled.jsonl")
    more["prose"] = tiny.write_jsonl(root / "prose.jsonl", tiny.documents(120))
    policy = tiny.policy_settings(models, root)
    more.update(rules=policy["model.policy"], written=policy["data.source"])
    return Runs(root, device, {**models, **more}, root / "data")


FAMILIES = ("qwen3", "gemma2", "mixtral", "lfm2")


@pytest.mark.parametrize("name", RUNS)
def test_a_recipe_trains_stops_and_resumes_to_the_same_weights(runs, device, name, tmp_path):
    if device == "sim" and name not in ("energy", "decoder", "voice", "distil"):  # test_simulated.py resumes the rest.
        assert checkpoint(runs.root / runs[name])["global_step"] == 3
        return
    assert runs.train(name, tmp_path, callbacks(Signal={"step": 0})) == 143
    assert runs.train(name, tmp_path) == 0
    paths = (folder / "checkpoints/last.ckpt" for folder in (tmp_path, runs.root / runs[name]))
    resumed, unbroken = (read_shards(load_checkpoint(path), path) for path in paths)
    assert resumed["global_step"] == 3
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"], rtol=0, atol=0)


FIXED = Pplm(stepsize=0.05, num_iterations=1, window_length=2, horizon_length=2)
GUIDES = {
    "plain": {"lm": "{llama}", "top_k": 0, "top_p": 0.9},
    "words": {"lm": "{gpt2}", "words": [WORDS, (WORDS, -0.5)]},
    "weighted": {"attribute": "{head}:positive", "words": WORDS, "method": "weighted"},
    "head": {"attribute": "{head}:positive:-1", "candidates": 2},
    "the authors' head": {"attribute": "{head}:positive", "pplm": FIXED},
    **{name: {"lm": f"{{{name}}}", "words": WORDS, "pplm": FIXED} for name in FAMILIES},
    "energy": {"energy": "{energy}", "candidates": 3, "resample": "blocks", "block_tokens": 2},
    "causal": {"energy": "{causal}", "candidates": 4, "resample": "smc", "block_tokens": 2},
    "light": {"energy": "{light}", "candidates": 3},
    "residual": {"residual": "{residual}", "coherence": "{encoder}", "candidates": 2},
    "trained lm": {"lm": "{lm}", "scorer": lambda prompt, text: len(text), "candidates": 2},
    "plan": {"plan": "{decoder}", "sentences": 3, "last": "Police slept.", "words": WORDS},
    "forced plan": {"plan": "{decoder}", "force_length": True, "max_new_tokens": 28},
    "sections": {"plan": "{lora}"},
    "value": {"guides": "{value}:-1", "energy": "{causal}", "candidates": 2},
    "vector": {"guides": "{vector}:positive", "samples": 2, "stop": "e"},
    "chat": {"lm": "{chat}", "system": "Hi", "ban": ["a"], "stop": "e", "min_p": 0.1, "repetition_penalty": 1.3},
    "capped value": {"guides": "{capped value}"},
}


@pytest.mark.parametrize("name", GUIDES)
def test_a_guide_writes_what_it_does_on_the_cpu_and_runs_in_bf16(runs, device, name, monkeypatch):
    given = {key: value.format_map(runs) if isinstance(value, str) else value for key, value in GUIDES[name].items()}

    def written(**where):
        return steerlet.generate(PROMPTS[::2], **{"max_new_tokens": 5, **given, **where})

    assert any(sample.token_ids for sample in written(device=device))
    monkeypatch.setattr(devices, "has_bf16", lambda _: False)
    found, expected = written(device=device), written(device="cpu")
    assert [sample.token_ids for sample in found] == [sample.token_ids for sample in expected]


@pytest.mark.parametrize("name", ["energy", "causal", "light", "head", "encoder"])
def test_scores_are_near_the_cpus(runs, device, name):
    found, expected = (steerlet.score(runs[name], tiny.documents(1), device=one)[0].score for one in (device, "cpu"))
    assert found == pytest.approx(expected, rel=0.2, abs=0.05)


ENERGY = {"prefixes": 2, "candidates": 2, "block_tokens": 2, "position_prefixes": 1, "position_candidates": 2}
STEERING = {"prompts": ["A"], "samples": 2, "max_new_tokens": 3, "strengths": (), "fluency_lm": "{other_gpt2}"}
EVALUATIONS = {
    "energy": {**ENERGY, "compare": ["{lm}", "{residual}", "{causal}"]},
    "light": ENERGY,
    "encoder": {"pooled": ["{roberta}"], "compare": ["{vae}"]},
    "decoder": {"documents": 2, "forced_documents": 1, "forced_tokens": 4, "experiments": ("forced", "infilling")},
    "words": {**STEERING, "words": [WORDS], "lm": "{gpt2}", "judge": "{roberta}"},
    "head": {**STEERING, "judge": "{judge}"},
    "vector": {**STEERING, "targets": ["positive"], "judge": "{judge}", "damage": True, "subject_judge": "{roberta}"},
}


@pytest.mark.parametrize("name", EVALUATIONS)
def test_an_evaluation_runs_and_loads_each_lm_once(runs, device, name, tmp_path, monkeypatch):
    def named(value):
        if isinstance(value, list):
            return list(map(named, value))
        return value.format_map(runs) if isinstance(value, str) else value

    runs.models["judge"] = tiny.classifier(tmp_path / "judge", runs["roberta"], ["negative", "positive"])
    given, guide = {key: named(value) for key, value in EVALUATIONS[name].items()}, name != "words" and runs[name]
    if given.setdefault("damage", False):
        (tmp_path / "requests.txt").write_text("A\nThe mayor")
        questions = tiny.write_rows(
            tmp_path / "q.jsonl", [{"question": "Who?", "choices": ["A", "Police"], "answer": 0}]
        )
        given.update(requests=tmp_path / "requests.txt", questions=questions, reply_tokens=2)
    loaded, load = [], loading.pretrained_weights
    monkeypatch.setattr(loading, "pretrained_weights", lambda *args: loaded.append(args[1]) or load(*args))
    rows = steerlet.evaluate(guide or None, device=device, report=tmp_path / "report.html", **given)
    assert 0 < len(loaded) == len(set(loaded))
    if name in ("energy", "light"):
        on_cpu = steerlet.evaluate(guide, device="cpu", **given)
        assert rows[0]["perplexity"] == pytest.approx(on_cpu[0]["perplexity"], rel=1e-3)
    assert len(rows) > 2


@pytest.mark.parametrize("name", ["energy", "residual", "decoder"])
def test_a_run_loads_each_model_in_the_dtype_and_on_the_device_of_its_use(runs, device, name, tmp_path, monkeypatch):
    runs["encoder"]
    loaded, load = [], loading.pretrained_weights

    def noting(*args):
        model = load(*args)
        loaded.append((model.dtype, model.device.type, getattr(model, "use_kernels", False)))
        return model

    monkeypatch.setattr(loading, "pretrained_weights", noting)
    assert runs.train(name, tmp_path) == 0
    frozen, trained = (torch.bfloat16, device, False), (torch.float32, device, False)
    assert loaded == {"energy": [frozen], "residual": [frozen, trained], "decoder": [trained, frozen]}[name]


def on_both(device, name, prompts=PROMPTS, **options):
    """In fp32, the samples on the CPU and on the device."""
    tokenizer = tiny.byte_tokenizer([tiny.END], bos_token=tiny.END, eos_token=tiny.END)
    lms = [steerlet.load_lm(families.build(name, len(tokenizer)).to(x), tokenizer=tokenizer) for x in ("cpu", device)]
    return [[x.token_ids for x in steerlet.generate(prompts, lm=lm, max_new_tokens=7, **options)] for lm in lms]


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "gemma2"])
@pytest.mark.parametrize(
    "options",
    [
        {"prompts": "A"},
        {"samples": 3, "stop": "e"},
        {"scorer": e_count, "candidates": 3, "resample": "blocks", "block_tokens": 4},
    ],
    ids=["one row", "rows leave", "rows are resampled"],
)
def test_replayed_steps_write_what_the_cpu_does(device, name, options, monkeypatch, caplog):
    captures, captured = [], graphs._captured
    monkeypatch.setattr(graphs, "_captured", lambda *given: captures.append(1) or captured(*given))
    here, there = on_both(device, name, **options)
    assert here == there
    assert captures
    assert "could not be captured" not in caplog.text


def test_a_servers_jobs_leave_their_graphs_to_share_a_pass(device, models, monkeypatch):
    monkeypatch.setattr(devices, "has_bf16", lambda _: False)
    assert_as_alone(steerlet.load_lm(models["llama"], device=device), [{}, {"samples": 2}, {"top_p": 0.8}])


def test_a_hook_is_called_at_every_step(device):
    class Counted:
        calls = 0

        def steer(self, batch, start):
            batch.lm.model.transformer.h[0].register_forward_hook(lambda *_: setattr(self, "calls", self.calls + 1))
            return start(batch)

    on_both(device, "gpt2", "A", guides=(guide := Counted()))
    assert guide.calls == 2 * 7


@pytest.mark.parametrize("case", ["plain", "words", "head", "weighted", "plan"])
def test_the_token_loop_has_no_traffic_with_the_host(device, models, case, runs):
    lm = steerlet.load_lm(models["gpt2"], device=device)
    given = {
        "plain": {},
        "words": {"words": [WORDS, (WORDS, -0.5)], "pplm": Pplm(window_length=2, num_iterations=1)},
        "head": {"attribute": (sine_head(lm), "1", -1), "pplm": Pplm(num_iterations=1)},
        "weighted": {"words": WORDS, "attribute": (sine_head(lm), "1"), "method": "weighted"},
        "plan": {"lm": None, "force_length": True},
    }[case]
    if case == "plan":
        given["plan"] = steerlet.load(runs["decoder"], device=device)
    options = {"lm": lm, "samples": 2, **given}
    found = per_step(lambda tokens: steerlet.generate(["A", "The mayor"], max_new_tokens=tokens, **options), 3, 5)
    assert found["read-backs"] == found["uploads"] == 0 < found["launches"]
    assert case != "plain" or found["launches"] < 50
