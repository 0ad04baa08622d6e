"""What the server says about itself: its banner, models, settings, metrics and OpenAPI document."""
