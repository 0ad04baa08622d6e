"""Looks after the machine: what it has, what to run on it, and how to run that best."""
