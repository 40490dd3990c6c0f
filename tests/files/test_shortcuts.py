"""Merging and blame cost what changed, and each shortcut gives what the plain way gives."""

import gc
import random
import runpy
import weakref
from collections import Counter

import pytest
from support import ROOT
from support.work import work_of

import anabranch as ab
from anabranch._files import histogram, lines, merge, merge_lines
from anabranch._files.tree import Tree
from anabranch._session import ancestry, blame, graph
from anabranch._session.merge_files import merge_bases
from anabranch._session.session import node_of

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/growth.py"))


@pytest.mark.parametrize("branches", ["talkers", "writers", "editors"])
def test_the_last_of_many_merges_costs_what_an_early_one_does(branches):
    def last(count):
        base, (*others, branch) = BENCHMARK[branches](count)
        return work_of(BENCHMARK["one_at_a_time"](base, others).merge, branch)

    assert last(400) < 2 * last(40)


def test_blame_after_many_merges_costs_the_same_for_each():
    def work(count):
        return work_of(BENCHMARK["one_at_a_time"](*BENCHMARK["editors"](count)).blame, "a.py")

    assert work(200) < 12 * work(20)


def test_a_small_edit_of_a_large_file_is_merged_with_no_loop_over_its_lines():
    def work(every):
        base, branches = BENCHMARK["editors"](3, every)
        return work_of(base.merge, *branches) + work_of(branches[0].merge, branches[1])

    assert work(10_000) < 2 * work(100)


def test_what_a_merge_keeps_for_the_next_holds_no_session_alive():
    base, branches = BENCHMARK["talkers"](50)
    merged = BENCHMARK["one_at_a_time"](base, branches)
    nodes = [weakref.ref(node) for node in graph.ancestors([node_of(merged)])]
    del base, branches, merged
    gc.collect()
    assert not any(node() for node in nodes)


def taken(monkeypatch, module, name):
    """Counts how often a shortcut applies, and how often it does not."""
    tally, shortcut = Counter(), getattr(module, name)

    def counted(*args):
        result = shortcut(*args)
        tally[bool(result)] += 1
        return result

    monkeypatch.setattr(module, name, counted)
    return tally


@pytest.mark.parametrize("seed", range(8))
def test_a_walk_that_is_taken_over_finds_what_a_whole_one_does(seed, monkeypatch):
    monkeypatch.setattr(ancestry, "_WORTH_KEEPING", 2)
    rng = random.Random(seed)
    sessions = [ab.Session("one"), ab.Session("another")]
    for n in range(120):
        receiver = rng.choice(sessions[-3:] if rng.random() < 0.6 else sessions)
        if rng.random() < 0.5:
            sessions.append(receiver.say(str(n)))
            continue
        branches = rng.choices(sessions, k=rng.randint(1, 3))
        tips = tuple(map(node_of, [receiver, *branches]))
        reached = [set(graph.reachable([tip])) for tip in tips]
        owners, bases = {}, []
        for index in range(1, len(tips)):
            earlier = set().union(*reached[:index])
            owners |= {node.id: index for node in reached[index] - earlier}
            shared = reached[index] & earlier
            latest = shared - {parent for node in shared for parent in node.parents}
            bases.append(tuple(sorted(latest, key=lambda node: (-node.generation, node.id))))
        assert ancestry.parting(tips[0], tips[1:]).owners == owners
        assert merge_bases(tips) == bases
        sessions.append(receiver.merge(*branches))


def plain_histogram(old, new):
    """Indexes every box afresh, and compares a line at a time."""

    def anchor(a, b):
        places = {}
        for x, line in enumerate(a):
            places.setdefault(line, []).append(x)
        best, rarest, y = None, 65, 0
        while y < len(b):
            found, following, end = places.get(b[y], ()), y + 1, 0
            for x in found if len(found) <= rarest else ():
                if x < end:
                    continue
                shift, start, end = y - x, x, x + 1
                while min(start, start + shift) > 0 and a[start - 1] == b[start - 1 + shift]:
                    start -= 1
                while end < min(len(a), len(b) - shift) and a[end] == b[end + shift]:
                    end += 1
                following = max(following, end + shift)
                rarity = min(len(places[line]) for line in a[start:end])
                if rarity < rarest or end - start > (best[2] if best else 1):
                    best, rarest = (start, start + shift, end - start), rarity
            y = following
        return best if rarest < 65 else None

    def flags(a, b):
        if not (run := anchor(a, b)):
            return [found[:-1] for found in lines.shortest_edit(a, b)]
        x, y, length = run
        above, below = flags(a[:x], b[:y]), flags(a[x + length :], b[y + length :])
        return [one + bytes(length) + other for one, other in zip(above, below, strict=True)]

    return lines.placed(old, new, *(found + b"\0" for found in flags(old, new)))


def some_lines(rng, count, rare):
    """Lines of which a share are rare, and the rest of few kinds."""
    return [b"%d\n" % rng.randrange(500 if rng.random() < rare else 3) for _ in range(count)]


def edited(rng, old, edits, rare):
    """With lines replaced, and blocks moved or copied."""
    new = list(old)
    for _ in range(edits):
        at = rng.randint(0, len(new))
        if rng.random() < 0.75:
            new[at : at + rng.randrange(3)] = some_lines(rng, rng.randrange(3), rare)
            continue
        block = new[at : at + rng.randrange(20)]
        if rng.random() < 0.7:
            del new[at : at + len(block)]
        to = rng.randint(0, len(new))
        new[to:to] = block
    return new


def test_the_histogram_diff_is_that_of_the_plain_method():
    rng = random.Random(0)
    for _ in range(300):
        rare = rng.choice([0, 0.3, 0.9])
        old = some_lines(rng, rng.choice([0, 4, 30, 250]), rare)
        base = histogram.Base(old)
        for edits in (1, 3, 12):
            new = edited(rng, old, edits, rare)
            assert base.diff(new) == plain_histogram(old, new)


def test_a_spliced_edit_is_where_the_whole_merge_puts_it(monkeypatch, rounds=4000):
    rng = random.Random(0)
    cases = []
    for _ in range(rounds):
        rare = rng.choice([0.3, 0.6, 1])
        old = some_lines(rng, rng.choice([3, 12, 40]), rare)
        sides = [edited(rng, old, rng.randint(1, most), rare) for most in (6, 2)]
        versions = [b"".join(side)[: -1 if rng.random() < 0.1 else None] for side in sides]
        cases.append((b"".join(old), list(zip("ab", versions, strict=True))))
    tally = taken(monkeypatch, merge_lines, "splice")
    quick = [merge_lines.merge_lines(*case) for case in cases]
    assert min(tally[True], tally[False]) > 500
    monkeypatch.setattr(merge_lines, "splice", lambda *args: None)
    for case, result in zip(cases, quick, strict=True):
        assert result == merge_lines.merge_lines(*case), case


def changed(rng, tree):
    """With files and folders written, removed and renamed, among few names."""
    for _ in range(rng.randint(1, 3)):
        path = "/".join(rng.choices("abc", k=rng.randint(1, 3)))
        files = dict(tree.items())
        old = rng.choice([*files, path])
        if rng.random() < 0.3:
            old = old.partition("/")[0]
        inside = {name: file for name, file in files.items() if f"{name}/".startswith(f"{old}/")}
        try:
            match rng.randrange(4):
                case 0:
                    tree = tree.write(path, b"".join(some_lines(rng, 6, 1)))
                case 1 if old in files:
                    text = edited(rng, lines.split(files[old].blob.read()), 1, 1)
                    tree = tree.write(old, b"".join(text))
                case 2:
                    tree = tree.replace(dict.fromkeys(inside))
                case _:
                    moved = {path + name[len(old) :]: file for name, file in inside.items()}
                    tree = tree.replace(dict.fromkeys(inside)).replace(moved)
        except ab.UsageError:  # a file and a folder of one name
            pass
    return tree


def test_changes_laid_over_a_tree_are_what_the_whole_merge_gives(monkeypatch, rounds=600):
    rng = random.Random(0)
    tally = taken(monkeypatch, merge, "stays_in_place")
    cases = []
    for _ in range(rounds):
        base = Tree.of({path: b"".join(some_lines(rng, 6, 1)) for path in ("a/a", "a/b/c", "b/a")})
        ours = changed(rng, base)
        for _ in range(3):
            case = base, ours, changed(rng, base), ("ours", "theirs")
            ours = merge.merge_trees(*case)
            cases.append((case, ours))
    assert min(tally[True], tally[False]) > 300
    monkeypatch.setattr(merge, "stays_in_place", lambda *args: False)
    for case, result in cases:
        assert result == merge.merge_trees(*case)


def test_a_line_that_only_one_parent_has_is_blamed_as_by_comparing_them(monkeypatch):
    rng = random.Random(0)
    merged = []
    for _ in range(40):
        sessions = [ab.Session(files={"a": b"".join(some_lines(rng, 40, 0.7))})]
        for n in range(8):
            start = rng.choice(sessions)
            text = b"".join(edited(rng, lines.split(start.files["a"]), 1, 0.7))
            sessions.append(sessions[-1].merge(start.fork(str(n)).write("a", text)))
        merged.append(sessions[-1])
    tally = taken(monkeypatch, blame, "_only_places")
    quick = [session.blame("a") for session in merged]
    assert min(tally[True], tally[False]) > 20
    monkeypatch.setattr(blame, "_only_places", lambda *args: None)
    assert quick == [session.blame("a") for session in merged]
