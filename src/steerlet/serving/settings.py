"""The server's own settings. They import no torch."""

from dataclasses import asdict, dataclass

from steerlet.errors import UserError, require_at_least

API_KEY = "STEERLET_API_KEY"


@dataclass(frozen=True, kw_only=True)
class Serving:
    """How to serve.

    Args:
        host: The address to listen on. Set STEERLET_API_KEY before you give any other than this machine's own.
        port: With 0, any free one.
        name: The model's id in requests.
        max_body_bytes: The largest request.
        max_upload_seconds: The longest that a request may take to arrive.
        max_request_tokens: The most new tokens that a request may ask for.
        max_n: The most choices in a request, over all of its prompts.
        max_queue: The most requests that may be waiting or under way.
        grace_seconds: How long the requests that are under way may go on after SIGTERM.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    name: str = "steerlet"
    max_body_bytes: int = 2**18
    max_upload_seconds: int = 10
    max_request_tokens: int = 1024
    max_n: int = 16
    max_queue: int = 256
    grace_seconds: float = 10.0

    def __post_init__(self) -> None:
        limits = {name: value for name, value in asdict(self).items() if name.startswith("max_")}
        require_at_least(1, **limits)
        require_at_least(0, grace_seconds=self.grace_seconds)
        if not 0 <= self.port < 2**16:
            raise UserError(f"port is {self.port}, but must be from 0 to 65535.")
