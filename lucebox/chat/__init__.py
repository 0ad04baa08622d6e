"""Conversations in, events out. Knows templates, thinking and tool calls, but no API dialect."""
