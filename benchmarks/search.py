"""Search beside single attempts, at equal model calls, on small functions with tests.

    python benchmarks/search.py [--model local] [--calls 3] [--repeats 1] [--id NAME]

A search is guided by two visible tests. Each result is then judged by those and by hidden ones.
The single attempts get as many calls as a search does, as further repeats. The tasks and their
tests are model-written. With the same --id, it goes on where it stopped.
"""

import argparse
import re
import time

import anabranch as ab
from anabranch.evals import Case, Score, evaluate
from anabranch.search import BestOf, TreeSearch
from anabranch.tools import python

VISIBLE = 2
TASKS = {
    "count_vowels(text): the number of vowels in text, in either case": [
        (["Apple"], 2), (["sky"], 0), (["AEIOU x"], 5), ([""], 0)],
    "second_largest(numbers): the second largest distinct number": [
        ([[1, 5, 3]], 3), ([[4, 4, 2]], 2), ([[-1, -2, -3]], -2), ([[9, 1, 9, 8]], 8)],
    "reverse_words(text): the words of text in reverse order": [
        (["a b c"], "c b a"), (["hi there"], "there hi"), (["one"], "one"), (["x y"], "y x")],
    "digit_sum(n): the sum of the digits of an integer, which may be negative": [
        ([123], 6), ([-45], 9), ([0], 0), ([-1000], 1)],
    "unique(items): the items without duplicates, in their first order": [
        ([[3, 1, 3, 2]], [3, 1, 2]), ([[2, 2, 1]], [2, 1]), ([[]], []), ([[5, 4, 5]], [5, 4])],
    "running_total(numbers): the list of cumulative sums": [
        ([[1, 2, 3]], [1, 3, 6]), ([[5]], [5]), ([[]], []), ([[2, -2, 4]], [2, 0, 4])],
    "initials(name): the first letter of each word, in upper case, joined": [
        (["ada lovelace"], "AL"), (["Grace b Hopper"], "GBH"), (["x"], "X"), (["a b"], "AB")],
    "chunks(items, size): the list cut into lists of that size": [
        ([[1, 2, 3], 2], [[1, 2], [3]]), ([[1, 2], 1], [[1], [2]]), ([[], 3], []),
        ([[1, 2], 5], [[1, 2]])],
    "is_leap(year): whether it is a leap year": [
        ([2024], True), ([1900], False), ([2000], True), ([2023], False)],
    "rotate(items, k): the list rotated right by k places": [
        ([[1, 2, 3], 1], [3, 1, 2]), ([[1, 2, 3], 4], [3, 1, 2]), ([[1, 2], 0], [1, 2]),
        ([[1, 2, 3, 4], 2], [3, 4, 1, 2])],
    "longest_word(text): the longest word, and of equals the first": [
        (["a bbb cc"], "bbb"), (["ab cd"], "ab"), (["x"], "x"), (["to be longer"], "longer")],
    "median(numbers): the median of an unsorted list": [
        ([[3, 1, 2]], 2), ([[4, 1, 2, 3]], 2.5), ([[7]], 7), ([[9, 1]], 5)],
}  # fmt: skip

CHECK = """
import json
space = {{}}
for call, wanted in {tests!r}:
    try:
        exec(open("solution.py").read(), space)
        got = eval(call, space)
    except BaseException as error:
        got = error
    print("\\n@ ok" if got == wanted else f"\\n@ {{call}} gave {{got!r:.80}}, not {{wanted!r}}.")
"""

coder = ab.Agent("You write short Python functions. Reply with only the code.", name="coder")


@ab.workflow
def solve(session):
    answered = coder(session)
    fenced = re.search(r"```(?:python)?\n(.*?)(?:```|$)", answered.text, re.S)
    return answered.write("solution.py", fenced[1] if fenced else answered.text)


def tests_of(task):
    name = task.partition("(")[0]
    return [(f"{name}({repr(args)[1:-1]})", wanted) for args, wanted in TASKS[task]]


def checked(session, tests):
    printed = python.call(session, code=CHECK.format(tests=tests), timeout=10).output.stdout
    lines = re.findall(r"^@ (.*)", printed, re.M)
    return Score(lines.count("ok") / len(tests), " ".join(one for one in lines if one != "ok"))


def visible(session):
    return checked(session, tests_of(session.files["task"].decode())[:VISIBLE])


def hidden(result, case):
    return checked(result, tests_of(case.name)).value == 1


def case_of(task):
    examples = " and ".join(f"{call} == {to!r}" for call, to in tests_of(task)[:VISIBLE])
    prompt = f"Write the Python function {task}. For example, {examples}."
    return Case(prompt, files={"task": task}, name=task)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="local")
    parser.add_argument("--calls", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--id", default=time.strftime("search-%Y%m%d-%H%M%S"))
    args = parser.parse_args()
    model = ab.Model(args.model, max_tokens=160)
    ways = {
        "single": (solve, args.repeats * args.calls),
        "BestOf": (BestOf(solve, visible, n=args.calls), args.repeats),
        "TreeSearch": (TreeSearch(solve, visible, steps=args.calls), args.repeats),
    }
    cases = list(map(case_of, TASKS))
    reports = {}
    for name, (flow, repeats) in ways.items():
        id = f"{args.id}-{name}"
        report = reports[name] = evaluate(flow, cases, hidden, repeats=repeats, model=model, id=id)
        print(f"{name}: {report!r}\n  {report.usage}", flush=True)
        if name == "single":
            print(f"  pass@{args.calls} {report.pass_at(args.calls):.3f}", flush=True)
        else:
            print(f"  against single: {report.compare(reports['single'])!r}", flush=True)
    print(f"{time.process_time():.0f} CPU-seconds in this process")


if __name__ == "__main__":
    main()
