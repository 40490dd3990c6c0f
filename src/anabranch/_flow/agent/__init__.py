"""The tool loop that every layer with a model runs."""
