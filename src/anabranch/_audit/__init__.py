"""Questions asked of a stored run. None of them needs the workflow's code."""
