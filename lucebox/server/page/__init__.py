"""The page at /: its files, and the parser that formats its replies."""
