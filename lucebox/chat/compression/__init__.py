"""Prefill compression of conversations: what may be cut, and cutting it."""
