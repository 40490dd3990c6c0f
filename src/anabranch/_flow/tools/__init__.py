"""Tools: what they are made from, and how one call of one is made at most once."""
