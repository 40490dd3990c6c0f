"""Reaching servers: HTTP, PostgreSQL, waiting between tries, and holding calls back."""
