"""The metrics of a head. Each row of `values` holds a text's logits, and then its label."""

from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid
from torchmetrics.functional.classification import (
    multiclass_calibration_error,
    multiclass_confusion_matrix,
    multiclass_f1_score,
)

_CALIBRATION_BINS = 15


def _logits_and_labels(values: Tensor) -> tuple[Tensor, Tensor]:
    return values[:, :-1], values[:, -1].long()


def classification_metrics(values: Tensor, class_weights: Tensor | None = None) -> dict[str, Tensor]:
    logits, labels = _logits_and_labels(values)
    classes = logits.shape[1]
    probabilities = logits.softmax(-1)
    return {
        "loss": cross_entropy(logits, labels, class_weights),
        "accuracy": (logits.argmax(-1) == labels).double().mean(),
        "macro_f1": multiclass_f1_score(logits, labels, classes, average="macro"),
        "calibration_error": multiclass_calibration_error(probabilities, labels, classes, n_bins=_CALIBRATION_BINS),
    }


def preference_metrics(rewards: Tensor) -> dict[str, Tensor]:
    """The loss and accuracy on pairs. Each row of `rewards` holds the rejected reply's, and then the chosen one's."""
    margins = rewards[:, 1] - rewards[:, 0]
    # Bradley and Terry (1952): −log σ(r(chosen) − r(rejected))
    loss = -logsigmoid(margins).mean()
    accuracy = (margins.sign() + 1).mean() / 2  # A tie counts as half.
    return {"loss": loss, "accuracy": accuracy}


def confusion_rows(values: Tensor, names: list[str]) -> list[dict[str, str | int]]:
    """A row for each true label, with how often each label was predicted."""
    logits, labels = _logits_and_labels(values)
    matrix = multiclass_confusion_matrix(logits, labels, logits.shape[1]).tolist()
    rows = []
    for true_name, counts in zip(names, matrix, strict=True):
        row: dict[str, str | int] = {"true": true_name}
        for predicted_name, count in zip(names, counts, strict=True):
            row[f"as {predicted_name}"] = count
        rows.append(row)
    return rows
