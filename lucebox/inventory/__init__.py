"""The models on this machine: their names, what each can do, and the space that they take."""
