"""`steerlet train`."""

import steerlet
from steerlet.training.layers import read_layers


def command(args: list[str]) -> None:
    read_layers(args)
    steerlet.train(args=args)
