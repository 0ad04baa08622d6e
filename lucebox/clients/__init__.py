"""The other end of the API: starting coding agents against the daemon, and a terminal chat."""
