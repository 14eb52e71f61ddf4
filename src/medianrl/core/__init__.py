"""What every layer uses: array types, spaces, messages, random streams, errors, files and the worker pool."""

__version__ = "0.1.0"
FORMAT = 2
"""The version of what is stored."""
