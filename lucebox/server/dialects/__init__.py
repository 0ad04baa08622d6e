"""A dialect is one vendor's API. It reads a request into a conversation, and writes events back.

Every response and stream event is declared once, as a TypedDict. mypy holds the writers to those
types, and the OpenAPI document is derived from them. They use `typing_extensions.TypedDict`,
because pydantic cannot read the standard one before Python 3.12.
"""
