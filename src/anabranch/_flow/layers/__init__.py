"""The layers that come with the library."""
