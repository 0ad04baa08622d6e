"""The table of routes: which path reads which body, and which handler and model it goes to."""
