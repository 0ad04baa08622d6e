"""From settings to a running model: find it, place it, plan its memory, and load it."""
