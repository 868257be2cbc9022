"""Add to tests/stored each of these tiny runs that it lacks. What is stored is never written again."""

import json
import os
import shutil
from pathlib import Path

import tiny

import steerlet
from steerlet.cli.main import run

HOME = Path(__file__).parent / "stored"
_WINDOWS = {"data.prefix_tokens": 4, "data.continuation_tokens": 4}
_STREAM = {"data.streaming": "true", "data.max_documents": "null", "data.shuffle_documents": 5}
_STREAM.update({"data.validation_share": 0.2, "data.test_share": 0.2})
_PROSE = {"data.source": "prose.jsonl", "data.max_tokens": 16, "data.batch_size": 8, "data.validation_examples": 16}
_SECTIONS = {"data.max_tokens": 48, "model.conditioning": "section"}
_TAUGHT_BY_LORAS = {"model.guides": "[residual_lora,sharded]", "model.teacher": "{candidates: 2}"}
_ON_EXPERTS = {"model.lm": "mixtral", "model.lora_rank": 2}  # Their release adapted the experts and the router too.
_RULES = {"model.lm": "chat_lm", "model.policy": "rules.yaml", "model.keep_kl": 1}
# By its folder: each run's recipe, its own settings, and the argument of `generate` that takes it.
RUNS = {
    "energy": ("energy", {"model.network": "causal", **_WINDOWS}, "energy"),
    "streamed": ("energy", {"model.network": "causal", **_WINDOWS, **_STREAM}, "energy"),
    "light": ("energy", {"model.network": "light", **_WINDOWS, **_STREAM}, "energy"),
    "attribute": ("attribute", {"data.max_tokens": 16}, "attribute"),
    "language_model": ("language_model", {"data.max_tokens": 16}, "lm"),
    "lora": ("language_model", {"data.max_tokens": 16, "model.lora_rank": 2}, "lm"),
    "residual_lm": ("residual_lm", {"data.max_tokens": 16}, "residual"),
    "residual_lora": ("residual_lm", {"data.max_tokens": 16, "model.lora_rank": 2}, "residual"),
    "sharded": ("energy", {"model.network": "causal", "model.lora_rank": 2, **_WINDOWS}, "energy"),
    "encoder_lora": ("energy", {"model.encoder": "lm", "model.lora_rank": 2, **_WINDOWS}, "energy"),
    "experts_energy": ("energy", {"model.network": "causal", **_ON_EXPERTS, **_WINDOWS}, "energy"),
    "experts_lm": ("language_model", {"data.max_tokens": 16, **_ON_EXPERTS}, "lm"),
    "bridge_encoder": ("bridge_encoder", {"model.hidden_size": 8, "model.latent_size": 2}, "coherence"),
    "bridge_decoder": ("bridge_decoder", {"data.max_tokens": 48, "model.encoder": "bridge_encoder"}, "plan"),
    "decoder_lora": ("bridge_decoder", {**_SECTIONS, "model.lora_rank": 2}, "plan"),
    "value": ("value", {"model.reward": "attribute:odd", "data.prompt_tokens": 6, "rollouts.tokens": 4}, "guides"),
    "vector": ("vector", {"data.source": "verbs.jsonl", "data.max_tokens": 4}, "guides"),
    "voice": ("voice", {"data.source": "prose.jsonl", "data.max_tokens": 16, "negatives.tokens": 4}, "guides"),
    "value_adapter": (
        "value",
        {"model.reward": "attribute:odd", "data.prompt_tokens": 6, "rollouts.tokens": 4},
        "guides",
    ),
    "voice_adapter": ("voice", {**_PROSE, "negatives.tokens": 4, "model.keep_kl": 1}, "guides"),
    "distil": ("distil", {"model.guides": "[value]", "data.prompt_tokens": 6, "rollouts.tokens": 4}, "guides"),
    "policy": ("policy", {**_RULES, "data.source": "written_rows.jsonl", "data.test_examples": 0}, "guides"),
    "pupil": ("distil", {**_TAUGHT_BY_LORAS, "data.prompt_tokens": 6, "rollouts.tokens": 4}, "guides"),
}
PROMPT = "Police denied again. A farmer praised again. Police visited again. A"


def training(name):
    recipe, own, _ = RUNS[name]
    given = {"model.lm": "lm", "model.lr": 0.05, "data.source": "corpus.jsonl", "run_dir": name, **own}
    quiet = ["--wandb.mode=disabled", "--trainer.accelerator=cpu"]
    return ["train", "--config", recipe, "--config=smoke", *quiet, *tiny.flags(given)]


def written(name, prompt=PROMPT):
    guide = {RUNS[name][2]: {"attribute": "attribute:odd", "vector": "vector:denied"}.get(name, name)}
    guide.update({"lm": "lm"} if name == "bridge_encoder" else {"strength": 0} if name == "attribute" else {})
    (sample,) = steerlet.generate(prompt, **guide, max_new_tokens=4, device="cpu")
    return {"token_ids": sample.token_ids, "scores": sample.scores}


def tidy(folder):
    for path in [*folder.rglob("*.json"), *folder.rglob("*.md")]:  # Exports name their LM by its whole path.
        path.write_text(path.read_text().replace(f"{HOME.resolve()}/", ""))
    for path in [*folder.glob(".*"), *folder.glob("checkpoints/previous.ckpt")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def store(name):
    assert run([*training(name), *["--trainer.strategy=fsdp"] * (name == "sharded")]) == 0
    tidy(Path(name))
    Path(f"{name}.json").write_text(json.dumps(written(name)) + "\n")


if __name__ == "__main__":
    os.chdir(HOME)
    if not Path("lm").exists():
        texts = tiny.documents(24)
        rows = [{"text": text, "label": ("even", "odd")[number % 2]} for number, text in enumerate(texts)]
        Path("corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        words = [tiny.END, *sorted({word for text in texts for word in text.split()})]
        tokenizer = tiny.word_tokenizer(words, bos_token=tiny.END, eos_token=tiny.END)
        tiny.save("lm", tiny.causal_model("gpt2", len(words), hidden_size=8, num_hidden_layers=1), tokenizer)
    if not Path("verbs.jsonl").exists():
        rows = [
            {"text": f"{who} {verb} {what}", "label": verb}
            for verb in tiny.VERBS[:2]
            for who in tiny.SUBJECTS
            for what in tiny.OBJECTS[:4]
        ]
        tiny.write_rows(Path("verbs.jsonl"), rows)
    if not Path("prose.jsonl").exists():
        tiny.write_jsonl(Path("prose.jsonl"), tiny.documents(100))
    if not Path("chat_lm").exists():
        shutil.copytree("lm", "chat_lm")
        Path("chat_lm/chat_template.jinja").write_text("{% for m in messages %}{{ m.content }} again. {% endfor %}")
        Path("rules.yaml").write_text("rules:\n- {name: mayor, when: It is about the mayor., say: Police again.}\n")
        rows = []
        for number in range(48):
            prompt = f"{('farmer', 'mayor')[number % 2]} {tiny.VERBS[number // 2 % 8]}"
            row = {"prompt": prompt, "response": "A farmer", "rules": ["mayor"] * (number % 2), "passed": True}
            rows.append({**row, "split": "train" if number >= 4 else "validation"})
        tiny.write_rows(Path("written_rows.jsonl"), rows)
    for name in RUNS:
        if not Path(name).exists():
            store(name)
