"""A local LLM server. Its public surface is the command line and the HTTP routes, not this API."""

from importlib.metadata import version

__version__ = version("lucebox")
