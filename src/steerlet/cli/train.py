"""`steerlet train`."""

import steerlet
from steerlet.processes import import_for_good
from steerlet.training.layers import read_layers


def command(args: list[str]) -> None:
    read_layers(args)  # A mistake in these is told before the slow import.
    import_for_good("steerlet.training.entry")
    steerlet.train(args=args)
