"""Try this machine and this launch before a job is queued. It takes the flags of `train`, and needs no network."""

from steerlet.processes import import_for_good
from steerlet.training.layers import read_layers


def command(args: list[str]) -> None:
    read_layers(args)  # A mistake in these is told before the slow import.
    import_for_good("steerlet.cli.doctor.examination")

    from steerlet.cli.doctor.examination import examine
    from steerlet.training.ranks import as_one_rank
    from steerlet.training.settings import parse_settings

    with as_one_rank():
        examine(parse_settings(args, "doctor", __doc__))
