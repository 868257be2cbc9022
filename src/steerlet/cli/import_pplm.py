"""Turn a head that the PPLM authors' trainer saved into an export. Only tensors are loaded from it."""

from steerlet.console import notice
from steerlet.parsing import new_parser


def command(args: list[str]) -> None:
    parser = new_parser("import-pplm", __doc__)
    parser.add_argument("head", help="The .pt file with mlp.weight and mlp.bias.")
    parser.add_argument("meta", help="The .json file beside it.")
    parser.add_argument("--out", required=True, metavar="DIR", help="A new folder for the export.")
    parser.add_argument("--lm", help="The head's LM, in place of the one that the .json file names.")
    flags = parser.parse_args(args)

    from steerlet.guides.pplm.imported import import_pplm

    spec = import_pplm(flags.head, flags.meta, flags.out, lm=flags.lm).spec
    notice(f"{flags.out} steers {spec.lm}. Its labels are: {', '.join(spec.labels)}.")
