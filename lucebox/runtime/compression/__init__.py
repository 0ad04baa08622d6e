"""Prefill compression on token ids: scoring, choosing what to keep, and deciding when."""
