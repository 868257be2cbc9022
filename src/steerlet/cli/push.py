"""Upload a guide's export to the Hugging Face Hub, where its id then stands for its folder."""

from pathlib import Path
from tempfile import TemporaryDirectory

from steerlet.console import notice
from steerlet.errors import UserError, first_line
from steerlet.parsing import new_parser
from steerlet.storage import is_export


def command(args: list[str]) -> None:
    parser = new_parser("push", __doc__)
    parser.add_argument("folder", help="A run's folder or its export. Only the export is sent.")
    parser.add_argument("repository", help="Such as your-name/mood. It is created if need be.")
    parser.add_argument("--public", action="store_true", help="Create a repository that anyone can read, or use one.")
    flags = parser.parse_args(args)
    if not is_export(flags.folder):
        raise UserError(f"{flags.folder} is no export, nor a run that has one yet.")

    from huggingface_hub import HfApi

    from steerlet.exports.export import find_export, read_manifest
    from steerlet.exports.sharing import public_copy

    folder = find_export(flags.folder)
    read_manifest(folder)  # A damaged export is refused before anything is sent.
    with TemporaryDirectory() as scratch:
        copy = Path(scratch, "export")
        has_local_lm = public_copy(folder, copy)
        if has_local_lm:
            notice("Its LM is on this machine, and is not sent. Others will have to give that LM with --lm.")
        try:
            hub = HfApi()
            name = hub.create_repo(flags.repository, private=not flags.public, exist_ok=True).repo_id
            if not (flags.public or hub.repo_info(name).private):
                raise UserError(f"{name} exists, and is public. To publish the guide there, add --public.")
            hub.upload_folder(repo_id=name, folder_path=copy, commit_message="Upload a guide")
        except UserError:
            raise
        except Exception as error:  # The Hub client has many kinds, and they differ between versions.
            raise UserError(
                f"could not push to {flags.repository}: {first_line(error)}\nLog in with `hf auth login`, with a token "
                "that may write there."
            ) from error
    print(f"The guide is at {name}.")
