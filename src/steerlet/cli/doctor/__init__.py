"""Try this machine and this launch before a job is queued. It takes the flags of `train`, and needs no network."""

from steerlet.cli.train.layers import read_layers


def command(args: list[str]) -> None:
    read_layers(args)

    from steerlet.cli.doctor.examination import examine
    from steerlet.cli.train.ranks import as_one_rank
    from steerlet.cli.train.settings import parse_settings

    with as_one_rank():
        examine(parse_settings(args, "doctor", __doc__))
