"""The APIs. Each dialect reads a request into a conversation, and writes events back."""
