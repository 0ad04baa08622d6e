"""Guesses tokens for the model to verify, several in one step. A guess changes only the speed."""
