"""The `local` sandbox on Windows."""
