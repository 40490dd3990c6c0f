"""Commands that look after a store: rm, gc, clean, verify, pack and unpack."""

from __future__ import annotations

import os

from anabranch._cli.commands import DONE, FAILED, Args, Commands, spell
from anabranch._cli.output import note, say, say_json
from anabranch._text import count
from anabranch.errors import NotFound


def register(commands: Commands) -> None:
    commands.add("rm", rm, "remove a run, or let go of a saved Session", json=False)
    commands.add("gc", gc, "delete what no run or saved Session uses", run=False)
    commands.add("clean", clean, "delete the cached results of sandboxes' setups", run=False)
    commands.add("verify", verify, "check every byte of the store", run=False)
    packed = commands.add("pack", pack, "write a run as one portable file", json=False)
    unpacked = commands.add("unpack", unpack, "add a packed run to the store", run=False)
    for parser in (packed, unpacked):
        parser.add_argument("file", metavar="FILE")


def rm(args: Args) -> None:
    from anabranch.stores import care

    care.remove(args.id, store=args.store)
    note(f"Removed {args.id}. To delete its data: {spell(args, 'gc')}")


def gc(args: Args) -> None:
    from anabranch.stores import care

    freed = care.gc(store=args.store)
    if args.json:
        say_json({"objects": freed.objects, "bytes": freed.bytes})
    else:
        say(f"Deleted {count(freed.objects, 'object')}, {count(freed.bytes, 'byte')}.")


def clean(args: Args) -> None:
    from anabranch.sandboxes import clean_cache

    removed = clean_cache()
    if args.json:
        say_json({"setups": removed})
    else:
        say(f"Deleted {count(removed, 'cached setup')}.")


def verify(args: Args) -> int:
    from anabranch.stores import care

    if "://" not in args.store.url and not os.path.exists(args.store.url):
        raise NotFound(f"There is no store at {args.store.url}. Name one with --store.")
    problems = care.verify(store=args.store)
    if args.json:
        say_json({"problems": problems})
    else:
        say("\n".join(problems) or f"Nothing in {args.store.url} is damaged or missing.")
    return FAILED if problems else DONE


def pack(args: Args) -> None:
    from anabranch.stores import care

    care.pack(args.id, args.file, store=args.store)
    note(f"Packed {args.id} into {args.file}.")


def unpack(args: Args) -> None:
    from anabranch.stores import care

    id = care.unpack(args.file, store=args.store)
    if args.json:
        say_json({"id": id})
    else:
        say(id)
