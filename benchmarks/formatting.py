"""How much of an energy's accuracy comes from a corpus's formatting, and how much from its language.

Pairs of a real and a sampled continuation are drawn from the test split, as in training. They are then narrowed to
those in which neither side has any mark of formatting, and compared with a rule that sees nothing but such marks.
"""

import argparse
import re
from collections import Counter

import numpy as np

import steerlet
from steerlet.callbacks.negatives import Negatives
from steerlet.datamodules.windows import WindowDataModule

MARKS = {
    "blank line": r"\n\n",
    "single line break": r"(?<!\n)\n(?!\n)",
    "non-ASCII": r"[^\x00-\x7f]",
    "straight quote": "[\"']",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("energy")
    parser.add_argument("source")
    parser.add_argument("--prefixes", type=int, default=256)
    args = parser.parse_args()

    energy = steerlet.load(args.energy)
    lm, spec = steerlet.load_lm(energy.spec.lm), energy.spec
    data = WindowDataModule(
        spec.prefix_tokens, spec.continuation_tokens, source=args.source, batch_size=32, test_examples=args.prefixes
    )
    data.prepare(lm.tokens)

    def marks(ids: list[int]) -> frozenset[str]:
        text = lm.tokens.decode(lm.tokens.through_eos(ids))
        return frozenset(
            [name for name, mark in MARKS.items() if re.search(mark, text)] + ["EOS"] * (lm.tokens.eos in ids)
        )

    pairs = []  # The real side's marks, the sampled side's, and whether the energy ranked the real side higher
    for batch in data.test_dataloader():
        Negatives(count=2).add(lm, batch, spec.continuation_tokens, {})
        groups = [[real, *sampled] for real, sampled in zip(batch["real"], batch["negatives"], strict=True)]
        for group, scores in zip(groups, energy.weigh(lm.tokens, batch["prefixes"], groups).tolist(), strict=True):
            pairs += [
                (marks(group[0]), marks(ids), scores[0] > s) for ids, s in zip(group[1:], scores[1:], strict=True)
            ]

    # The rule is fitted to the very pairs that judge it, which can only flatter it.
    real, sampled = (Counter(pair[side] for pair in pairs) for side in (0, 1))
    odds = {found: (real[found] + 1) / (sampled[found] + 1) for found in real.keys() | sampled.keys()}
    rows = {
        "energy, all pairs": [is_right for _, _, is_right in pairs],
        "energy, both sides with the same marks": [is_right for one, other, is_right in pairs if one == other],
        "energy, no marks on either side": [is_right for one, other, is_right in pairs if not one | other],
        "marks alone, all pairs": [(1 + np.sign(odds[one] - odds[other])) / 2 for one, other, _ in pairs],
    }
    for name, outcomes in rows.items():
        print(f"{name:40} {np.mean(outcomes):6.1%} of {len(outcomes)} pairs")


if __name__ == "__main__":
    main()
