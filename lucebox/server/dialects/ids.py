"""Responses, messages and tool calls get random ids, each with its vendor's prefix."""

import secrets

RANDOM_BYTES = 12


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(RANDOM_BYTES)
