"""The server describes itself here: its banner, health, models, settings, metrics and API."""
