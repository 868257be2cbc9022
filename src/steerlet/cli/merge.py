"""Fold value guides into their LM, and write an ordinary Hugging Face model that needs no steerlet."""

from steerlet.console import printable
from steerlet.parsing import new_parser


def command(args: list[str]) -> None:
    parser = new_parser("merge", __doc__)
    several = "A value guide. It may be given several times. A negative weight steers away."
    parser.add_argument("--guide", action="append", metavar="DIR[:WEIGHT]", required=True, help=several)
    parser.add_argument("--out", metavar="FOLDER", required=True, help="A new or empty folder, or an earlier merge.")
    parser.add_argument("--lm", help="Where the guides' LM is, if it has moved.")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="By default, the LM's own.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Let code that comes with the model run.")
    flags = parser.parse_args(args)

    from steerlet.api import merge

    out = merge(flags.guide, flags.out, lm=flags.lm, dtype=flags.dtype, trust_remote_code=flags.trust_remote_code)
    print(printable(f"The merged model is in {out}."))
