"""Make the detoxification experiment's two halves, so that its judge shares no row and no network with the head.

`split` writes a corpus with the even training rows, for the head, and the source's own validation and test rows.
`train` fine-tunes a small encoder on the odd training rows, and saves it as a Hugging Face classifier.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding

from steerlet.data.corpus import Corpus
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.settings import ReadSettings

_BATCH_SIZE = 32
_TOKENS = 48
_LR = 2e-4


def train(name: str, rows: list[Document], held_out: list[Document], out: Path) -> None:
    """Fine-tune the encoder `name` for one epoch, and save it in `out`."""
    torch.manual_seed(0)
    labels = sorted({row.label for row in rows})
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, id2label=dict(enumerate(labels))).train()
    model.get_input_embeddings().requires_grad_(False)

    def batch_of(documents: list[Document]) -> tuple[BatchEncoding, torch.Tensor]:
        texts = [row.text for row in documents]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=_TOKENS, return_tensors="pt")
        targets = torch.tensor([labels.index(row.label) for row in documents])
        return inputs, targets

    steps = torch.randperm(len(rows)).split(_BATCH_SIZE)
    optimiser = torch.optim.AdamW(model.parameters(), _LR, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LR, total_steps=len(steps), pct_start=0.1)
    for places in steps:
        inputs, targets = batch_of([rows[place] for place in places])
        model(**inputs, labels=targets).loss.backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()

    model.eval()
    right = 0
    with torch.no_grad():
        for start in range(0, len(held_out), _BATCH_SIZE):
            inputs, targets = batch_of(held_out[start : start + _BATCH_SIZE])
            predicted = model(**inputs).logits.argmax(-1)
            right += int((predicted == targets).sum())
    print(f"Trained on {len(rows):,} rows. Validation accuracy {right / len(held_out):.1%} on {len(held_out):,}.")
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


def write_corpus(rows: dict[str, list[Document]], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for split, documents in rows.items():
        lines = [json.dumps(row.as_row()) + "\n" for row in documents]
        (out / f"{split}.jsonl").write_text("".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["split", "train"])
    parser.add_argument("source", help="A folder with train, validation and test files.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()

    corpus = Corpus(args.source, ReadSettings())
    rows = {split: list(corpus.documents(shards, SkipCounter())) for split, shards in corpus.splits.items()}
    if args.step == "train":
        train(args.encoder, rows["train"][1::2], rows["validation"], args.out)
    else:
        write_corpus({**rows, "train": rows["train"][::2]}, args.out)


if __name__ == "__main__":
    main()
