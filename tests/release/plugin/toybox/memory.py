"""A memory that lasts as long as the process, and matches by shared words."""

import re
from collections import defaultdict
from threading import Lock

from msgspec.structs import replace

from anabranch.memory import fingerprint


def words(text):
    return set(re.findall(r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+", text.lower()))


class Notebook:
    def __init__(self, url, embeddings):
        self.lock = Lock()
        self.histories = defaultdict(list)
        """By scope. Each is the versions of one fact, and the last is current."""

    def history(self, scope, id):
        return next((h for h in self.histories[scope] if id in [fact.id for fact in h]), [])

    def add(self, scope, facts):
        with self.lock:
            return [self._add(scope, fact) for fact in facts]

    def _add(self, scope, fact):
        histories, old = self.histories[scope], self.history(scope, fact.supersedes)
        same = [h for h in histories if fingerprint(h[-1].text) == fingerprint(fact.text)]
        kept = same[0] if same else [replace(fact, supersedes=old[-1].id if old else None)]
        if not same:
            histories.append(kept)
        if old and old is not kept:
            histories.remove(old)
            kept[:0] = old
        return kept[-1]

    def facts(self, scope):
        return [history[-1] for history in self.histories[scope]]

    def search(self, scope, query, k):
        scored = [replace(f, score=len(words(f.text) & words(query))) for f in self.facts(scope)]
        return sorted((fact for fact in scored if fact.score), key=lambda fact: -fact.score)[:k]

    def forget(self, scope, id):
        with self.lock:
            if not (history := self.history(scope, id)):
                return False
            if history[-1].id == id:
                self.histories[scope].remove(history)
            else:
                history[:] = [fact for fact in history if fact.id != id]
            return True

    def scopes(self):
        return sorted(scope for scope, histories in self.histories.items() if histories)
