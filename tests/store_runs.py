"""Add to tests/stored a tiny run of each recipe that has none yet. What is stored is never written again."""

import json
import os
import shutil
from pathlib import Path

import tiny

import steerlet
from steerlet.cli.main import run

HOME = Path(__file__).parent / "stored"
# Each recipe's own settings, and the argument of `generate` that takes it.
RUNS = {
    "energy": ({"model.network": "causal", "data.prefix_tokens": 4, "data.continuation_tokens": 4}, "energy"),
    "attribute": ({"data.max_tokens": 16}, "attribute"),
    "language_model": ({"data.max_tokens": 16}, "lm"),
    "residual_lm": ({"data.max_tokens": 16}, "residual"),
    "bridge_encoder": ({"model.hidden_size": 8, "model.latent_size": 2}, "coherence"),
    "bridge_decoder": ({"data.max_tokens": 48, "model.encoder": "bridge_encoder"}, "plan"),
    "value": ({"model.reward": "attribute:odd", "data.prompt_tokens": 6, "rollouts.tokens": 4}, "guides"),
}
# The energy of the folder `streamed`, which the first release began.
STREAMED = ["--data.streaming=true", "--data.max_documents=null", "--data.shuffle_documents=5", "--run_dir=streamed"]
STREAMED += ["--data.validation_share=0.2", "--data.test_share=0.2"]


def training(recipe):
    given = {"model.lm": "lm", "model.lr": 0.05, "data.source": "corpus.jsonl", "run_dir": recipe, **RUNS[recipe][0]}
    return [
        "train",
        "--config",
        recipe,
        "--config=smoke",
        "--wandb.mode=disabled",
        "--trainer.accelerator=cpu",
        *tiny.flags(given),
    ]


def written(recipe):
    guide = {RUNS[recipe][1]: f"{recipe}:odd" if recipe == "attribute" else recipe}
    guide.update({"lm": "lm"} if recipe == "bridge_encoder" else {"strength": 0} if recipe == "attribute" else {})
    (sample,) = steerlet.generate(
        "Police denied again. A farmer praised again. Police visited again. A", **guide, max_new_tokens=4, device="cpu"
    )
    return {"token_ids": sample.token_ids, "scores": sample.scores}


def tidy(folder):
    for path in [*folder.rglob("*.json"), *folder.rglob("*.md")]:  # Exports name their LM by its whole path.
        path.write_text(path.read_text().replace(f"{HOME.resolve()}/", ""))
    for path in [*folder.glob(".*"), *folder.glob("checkpoints/previous.ckpt")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def store(recipe):
    assert run(training(recipe)) == 0
    tidy(Path(recipe))
    Path(f"{recipe}.json").write_text(json.dumps(written(recipe)) + "\n")


if __name__ == "__main__":
    os.chdir(HOME)
    if not Path("lm").exists():
        texts = tiny.documents(24)
        rows = [{"text": text, "label": ("even", "odd")[number % 2]} for number, text in enumerate(texts)]
        Path("corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        words = [tiny.END, *sorted({word for text in texts for word in text.split()})]
        tokenizer = tiny.word_tokenizer(words, bos_token=tiny.END, eos_token=tiny.END)
        tiny.save("lm", tiny.causal_model("gpt2", len(words), hidden_size=8, num_hidden_layers=1), tokenizer)
    for name in RUNS:
        if not Path(name).exists():
            store(name)
