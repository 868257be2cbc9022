"""Write two outputs of `generate --json` as a blind A/B sheet, for people to fill in."""

from pathlib import Path

from steerlet.console import notice
from steerlet.evaluation.sheets import key_of, write_sheet
from steerlet.parsing import new_parser
from steerlet.storage import local_path


def command(args: list[str]) -> None:
    parser = new_parser("sheet", __doc__)
    parser.add_argument("first", help="JSONL with prompt and text.")
    parser.add_argument("second", help="The same prompts, continued in another way.")
    parser.add_argument("--out", metavar="FILE", default="sheet.csv", help="The sheet. Its key is written beside it.")
    parser.add_argument("--seed", type=int, default=0, help="Keys the order of the pairs, and their sides.")
    flags = parser.parse_args(args)
    first = Path(flags.first).expanduser()
    second = Path(flags.second).expanduser()
    sheet = local_path(flags.out, "--out")
    pairs = write_sheet(first, second, sheet, flags.seed)
    notice(
        f"{sheet} has {pairs:,} pairs. Ask for A, B or tie in its choice column, and keep {key_of(sheet)} to yourself."
    )
