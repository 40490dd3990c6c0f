"""Text as index terms. Every SQL back end stores these, so changing them changes the format."""

from __future__ import annotations

import re
import sqlite3
import unicodedata
from functools import cache, lru_cache
from hashlib import sha256
from threading import Lock

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: no spaces, or endings joined to the word.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff"
    "\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
)
# `\w` leaves out the vowel signs of Indic scripts, and emoji.
_WORD = re.compile(
    f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+|[\U0001f300-\U0001faff])"
)
_ACCENT = re.compile("[\u0300-\u036f]")
_CLITIC = re.compile(r"(?<=\w)['\u2019](?:s|t|m|d|re|ve|ll)\b")
_LONGEST = 40

_COMMON = frozenset(
    """a about after again all also am an and any are as at be because been before being both but
    by can could did didn do does doesn doing don each for from had has have having he her here
    hers him his how i if in into is isn it its just me more most my no nor not of off on once only
    or other our out over own same she should so some such than that the their them then there
    these they this those through to too up us very was wasn we were what when where which while
    who whom whose why will with would you your
    的 了 是 在 和 有 我 你 他 她 它 们 吗 呢 吧 啊 这 那 个 什 么 哪 不 也 都 就 很""".split()  # noqa: SIM905
)

_stemming = Lock()


@cache
def _stemmer() -> sqlite3.Connection:
    # SQLite's Porter stemmer never changes, as a stored index requires, and needs no install.
    db = sqlite3.connect(":memory:", check_same_thread=False)
    db.execute("CREATE VIRTUAL TABLE word USING fts5(text, tokenize='porter ascii', content='')")
    db.execute("CREATE VIRTUAL TABLE stem USING fts5vocab(word, row)")
    return db


@lru_cache(maxsize=1 << 16)
def _stem(word: str) -> str:
    if not (word.isascii() and word.isalpha()):
        return word
    with _stemming:
        db = _stemmer()
        try:
            db.execute("INSERT INTO word VALUES (?)", (word,))
            return str(db.execute("SELECT term FROM stem").fetchone()[0])
        finally:
            db.rollback()


def _words(text: str) -> list[str]:
    text = _CLITIC.sub("", text.casefold())
    if not text.isascii():
        bare = _ACCENT.sub("", unicodedata.normalize("NFKD", text))
        text = unicodedata.normalize("NFC", bare).casefold()
    words: list[str] = []
    for run, word in _WORD.findall(text):
        if word:
            words.append(word[:_LONGEST])
        else:
            words += run
            words += map(str.__add__, run, run[1:])
    return words


def terms(text: str) -> list[str]:
    """Stemmed words; in scripts without spaces, characters and pairs of them."""
    return [_stem(word) for word in _words(text)]


def keywords(text: str) -> list[str]:
    """The distinct terms that say what a text is about."""
    words = _words(text)
    telling = [word for word in words if word not in _COMMON]
    # "Will" and "The Who" are names, but "what is it?" must not match every fact with an "is".
    if not telling and len(words) <= 2:
        telling = words
    return list(dict.fromkeys(map(_stem, telling)))


def fingerprint(text: str) -> str:
    """Equal for texts that differ only in case, spacing or a final full stop."""
    plain = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return sha256(plain.rstrip(".!\u3002\uff01 ").encode()).hexdigest()[:32]
