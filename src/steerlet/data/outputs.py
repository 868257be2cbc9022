"""What steerlet itself writes. It is no data, though `--data.source .` has it inside the source."""

from pathlib import Path

from steerlet.storage import cache_root

#: The first line of a run's config.yaml.
CONFIG_HEADING = "# The settings of a steerlet run.\n"
_RUN_ENTRIES = {
    "checkpoints",
    "config.yaml",
    "export",
    "metrics.csv",
    "overused.txt",
    "results.json",
    "samples",
    "wandb",
    "wandb_id.txt",
}


def _is_run(folder: Path) -> bool:
    config = folder / "config.yaml"
    if not config.is_file():
        return False
    with config.open("rb") as file:
        return file.readline(100).strip() == CONFIG_HEADING.strip().encode()


def _is_output_folder(folder: Path) -> bool:
    """Whether a folder is a run, the cache, or a model, whose merges.txt would otherwise be read as a text."""
    holds_weights = any(folder.glob("*.safetensors"))
    return holds_weights or _is_run(folder) or folder.resolve() == cache_root().resolve()


def outputs_among(files: list[Path], root: Path) -> set[Path]:
    """The files and folders under `root` that steerlet wrote.

    A run that trains in `root` itself shares it with the user's files, so there only the run's own entries count.
    """
    folders = {file.parent for file in files}
    for folder in list(folders):
        folders.update(folder.parents)
    outputs = set(filter(_is_output_folder, folders - {root, *root.parents}))
    if _is_run(root):
        outputs.update(entry for entry in root.iterdir() if entry.name in _RUN_ENTRIES)
    # Only the outermost: what lies within an output goes with it.
    return {output for output in outputs if outputs.isdisjoint(output.parents)}
