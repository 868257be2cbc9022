"""How good a head is. Each row of `values` holds a text's logits, and then its label."""

from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid
from torchmetrics.functional.classification import (
    multiclass_calibration_error,
    multiclass_confusion_matrix,
    multiclass_f1_score,
)


def _parts(values: Tensor) -> tuple[Tensor, Tensor, int]:
    return values[:, :-1], values[:, -1].long(), values.shape[1] - 1


def classification_metrics(values: Tensor, class_weights: Tensor | None = None) -> dict[str, Tensor]:
    logits, labels, classes = _parts(values)
    return {
        "loss": cross_entropy(logits, labels, class_weights),
        "accuracy": (logits.argmax(-1) == labels).double().mean(),
        "macro_f1": multiclass_f1_score(logits, labels, classes, average="macro"),
        "calibration_error": multiclass_calibration_error(logits.softmax(-1), labels, classes, n_bins=15),
    }


def preference_metrics(rewards: Tensor) -> dict[str, Tensor]:
    """Bradley–Terry: −log σ(r(chosen) − r(rejected)). Each row holds the rejected reply's reward, then the other's."""
    margins = rewards[:, 1] - rewards[:, 0]
    return {"loss": -logsigmoid(margins).mean(), "accuracy": (margins.sign() + 1).mean() / 2}


def confusion_rows(values: Tensor, names: list[str]) -> list[dict[str, str | int]]:
    """A row for each true label, with how often each label was predicted."""
    counts = multiclass_confusion_matrix(*_parts(values)).tolist()
    columns = [f"as {name}" for name in names]
    return [{"true": name, **dict(zip(columns, row, strict=True))} for name, row in zip(names, counts, strict=True)]
