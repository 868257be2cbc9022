"""Train a guide. The same command again goes on from the last checkpoint."""

from steerlet.training.layers import read_layers


def command(args: list[str]) -> None:
    read_layers(args)

    from steerlet.training.ranks import as_one_rank
    from steerlet.training.run import train
    from steerlet.training.settings import parse_settings

    with as_one_rank():
        train(parse_settings(args, "train", __doc__))
