"""Small batches, for tests of stores."""

import random

from anabranch._objects import BLOB, NODE, RECORD, digest, encode
from anabranch._session.usage import Usage
from anabranch.stores._protocol import Batch, Row

STATE = ("done", encode(RECORD, (), b"state"))


def step(run, number, size=40, **more):
    """A file, a node that links to it, and a row that links to the node."""
    noise = random.Random(f"{run} {number}").randbytes(size // 2).hex().encode()
    blob = encode(BLOB, (), noise)
    node = encode(NODE, [digest(blob)], b"node")
    row = Row(f"{number:032x}", f"scope/{number}", encode(RECORD, [digest(node)], b"row"))
    objects = {digest(blob): blob, digest(node): node}
    return Batch(objects, run, rows=[row], state=STATE, usage=Usage(1), **more)


def fill(store, run="r", steps=3, size=40):
    """Writes a finished run, and returns its objects."""
    objects = {}
    for number in range(steps):
        store.write(batch := step(run, number, size))
        objects |= batch.objects
    return objects
