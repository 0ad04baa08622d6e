"""The `lucebox` command. It turns flags into settings and holds no logic of its own."""
