"""Layers from Session to Session, tools, and the ways to combine them."""
