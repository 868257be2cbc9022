"""A client of a server with OpenAI's routes."""
