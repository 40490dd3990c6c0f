"""Keeping many runs of one workflow going, and following them, for clients of any protocol.

A protocol's adapter starts, reads and steers runs through a `Supervisor`, and turns the updates of
a `Feed` into its own messages. Nothing here knows how a client is reached.
"""
