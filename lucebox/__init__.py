"""A local LLM server. Its public surface is the command line and the HTTP routes, not this API."""


def __getattr__(name: str) -> str:
    """Looks up `__version__` on demand: that is slow, and at import Ctrl-C is not handled yet."""
    if name != "__version__":
        raise AttributeError(f"module 'lucebox' has no attribute {name!r}")
    from importlib.metadata import version

    return version("lucebox")
