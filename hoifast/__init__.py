"""Fast generation and repair of pictures of people interacting with things."""

__version__ = "0.1.0"
