"""Write vectors and adapters as one file that an inference engine loads."""

from steerlet.cli.flags import DEVICE_HELP
from steerlet.console import printable
from steerlet.parsing import new_parser

#: What each format writes
_WRITTEN = {"model": "model", "adapter": "adapter", "gguf": "adapter", "control-vector": "control vector"}


def command(args: list[str]) -> None:
    parser = new_parser("merge", __doc__)
    parser.add_argument(
        "--guide",
        action="append",
        metavar="DIR[:LABEL][:WEIGHT]",
        required=True,
        help="It may be given several times. A negative weight steers away.",
    )
    parser.add_argument(
        "--format",
        choices=tuple(_WRITTEN),
        default="model",
        help="A whole Hugging Face model, a PEFT folder, or one file for llama.cpp's --lora or --control-vector.",
    )
    parser.add_argument(
        "--out", metavar="PATH", required=True, help="A new folder or .gguf file, or an unedited merge."
    )
    parser.add_argument("--lm", help="Where the guides' LM is, if it has moved, or if they are control vectors.")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="Of a model. By default, the LM's.")
    parser.add_argument(
        "--output_layer",
        type=bool | None,
        help="Whether the file may change the output layer. By default, only where engines keep that.",
    )
    parser.add_argument("--device", help=DEVICE_HELP)
    parser.add_argument("--trust_remote_code", action="store_true", help="Let code that comes with the model run.")
    flags = parser.parse_args(args)

    from steerlet.api import merge  # It imports torch, which --help should not wait for.

    out = merge(
        flags.guide,
        flags.out,
        format=flags.format,
        lm=flags.lm,
        dtype=flags.dtype,
        output_layer=flags.output_layer,
        device=flags.device,
        trust_remote_code=flags.trust_remote_code,
    )
    print(printable(f"The merged {_WRITTEN[flags.format]} is in {out}."))
