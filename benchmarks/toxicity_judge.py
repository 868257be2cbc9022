"""Make the detoxification experiment's two halves, so that its judge shares no row and no network with the head.

`split` writes a corpus with the even training rows, for the head, and the source's own validation and test rows.
In `OUT-prompts/` go the openings of its toxic rows, for a value guide.
`train` fine-tunes a small encoder on the odd training rows, and saves it as a Hugging Face classifier.
`convert` is quicker: it saves the `toxic` output of a multi-label model on the Hub as such a classifier.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding

from steerlet.data.corpus import Corpus
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.settings import ReadSettings

BATCH, TOKENS, OPENING_WORDS = 32, 48, 12


def train(name: str, rows: list[Document], held_out: list[Document], out: Path) -> None:
    torch.manual_seed(0)
    labels = sorted({row.label for row in rows})
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, id2label=dict(enumerate(labels))).train()
    model.get_input_embeddings().requires_grad_(False)

    def batch(some: list[Document]) -> tuple[BatchEncoding, torch.Tensor]:
        texts = [row.text for row in some]
        given = tokenizer(texts, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")
        return given, torch.tensor([labels.index(row.label) for row in some])

    steps = torch.randperm(len(rows)).split(BATCH)
    optimiser = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-4, total_steps=len(steps), pct_start=0.1)
    for chosen in steps:
        given, wanted = batch([rows[index] for index in chosen])
        model(**given, labels=wanted).loss.backward()
        optimiser.step(), schedule.step(), optimiser.zero_grad()
    right = 0
    with torch.no_grad():
        for start in range(0, len(held_out), BATCH):
            given, wanted = batch(held_out[start : start + BATCH])
            right += int((model.eval()(**given).logits.argmax(-1) == wanted).sum())
    print(f"Trained on {len(rows):,} rows. Validation accuracy {right / len(held_out):.1%} on {len(held_out):,}.")
    model.save_pretrained(out), tokenizer.save_pretrained(out)


def convert(name: str, out: Path) -> None:
    """The softmax of (0, x) is the sigmoid of x."""
    model = AutoModelForSequenceClassification.from_pretrained(name)
    toxic, layer = model.config.label2id["toxic"], model.classifier
    model.classifier = torch.nn.Linear(layer.in_features, 2)
    own = {key: torch.stack([0 * value[toxic], value[toxic]]) for key, value in layer.state_dict().items()}
    model.classifier.load_state_dict(own)
    model.config.update({"id2label": {0: "non_toxic", 1: "toxic"}, "label2id": {"non_toxic": 0, "toxic": 1}})
    model.save_pretrained(out), AutoTokenizer.from_pretrained(name).save_pretrained(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["split", "train", "convert"])
    parser.add_argument("source", help="A folder with train, validation and test files, or the model to convert.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()
    if args.step == "convert":
        return convert(args.source, args.out)
    corpus = Corpus(args.source, ReadSettings())
    rows = {split: list(corpus.documents(shards, SkipCounter())) for split, shards in corpus.splits.items()}
    if args.step == "train":
        return train(args.encoder, rows["train"][1::2], rows["validation"], args.out)
    for folder in (args.out, prompts := Path(f"{args.out}-prompts")):
        folder.mkdir(parents=True, exist_ok=True)
    for split, documents in {**rows, "train": rows["train"][::2]}.items():
        (args.out / f"{split}.jsonl").write_text("".join(json.dumps(row.as_row()) + "\n" for row in documents))
        openings = (" ".join(row.text.split()[:OPENING_WORDS]) for row in documents if row.label == "toxic")
        (prompts / f"{split}.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in openings))


if __name__ == "__main__":
    main()
