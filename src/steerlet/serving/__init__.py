"""An HTTP server with OpenAI's routes for completions and chat."""
