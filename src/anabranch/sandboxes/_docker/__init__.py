"""The `docker:IMAGE` sandbox."""
