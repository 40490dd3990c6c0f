"""Back ends written as a third party would write them: on public names only."""
