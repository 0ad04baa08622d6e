"""This plumbing knows no dialect: access checks, request bodies, streaming and the access log."""
