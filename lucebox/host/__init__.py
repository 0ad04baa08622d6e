"""Probes the machine, chooses a model and settings for it, and tunes them."""
