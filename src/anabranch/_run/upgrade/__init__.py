"""Going on with an unfinished run under changed code.

Keys hold positions and digests, so changed code finds none of its records. An upgrade therefore
*translates* the journal: it runs the new code once, gives each call the result of the old call that
it corresponds to, and records that under its new key, in a new *generation* of the same run. After
that the run is resumed like any other, and so is replayed with no knowledge of upgrades.

- `alignment` decides which old call a new one corresponds to.
- `renaming` tells agents apart whose names have changed hands.
- `translation` is one try at the whole journal.
- `rebasing` applies an old change of files to the new code's files.

`_run/upgrading.py` drives it, and commits a translation in one transaction or not at all.
"""
