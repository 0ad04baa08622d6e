"""HTTP plumbing that knows no dialect: access, request bodies, streaming and the access log."""
