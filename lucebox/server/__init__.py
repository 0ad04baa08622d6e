"""This package is the HTTP daemon. Its imports point from introspection to dialects to http."""
