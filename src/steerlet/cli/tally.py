"""Read a filled-in A/B sheet, and give the preference rate with its test."""

import json
from pathlib import Path

from steerlet.console import printable
from steerlet.evaluation.sheets import key_of, read_sheet
from steerlet.parsing import new_parser


def command(args: list[str]) -> None:
    parser = new_parser("tally", __doc__)
    parser.add_argument("sheet", help="The sheet, with A, B or tie in its choice column.")
    parser.add_argument("--key", metavar="FILE", help="By default the one beside the sheet.")
    parser.add_argument("--data.encoding", default="utf-8", help="The encoding of a sheet with no BOM, such as cp1252.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    flags = parser.parse_args(args)
    sheet = Path(flags.sheet).expanduser()
    key = Path(flags.key).expanduser() if flags.key else key_of(sheet)
    tally = read_sheet(sheet, key, flags.data.encoding)
    if flags.json:
        print(json.dumps(tally))
        return
    first, second = tally["systems"]
    low, high = tally["rate_interval"]
    won, lost = tally["wins"]
    summary = (
        f"{first} beat {second} in {won} of {won + lost} pairs: {tally['rate']:.1%} ({low:.1%}–{high:.1%}), "
        f"p = {tally['p_value']:.3g} (sign test). Left out: {tally['ties']} tied, {tally['unanswered']} unanswered."
    )
    print(printable(summary))
