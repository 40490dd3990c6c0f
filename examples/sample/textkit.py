"""Small helpers for text."""


def count_vowels(text: str) -> int:
    """Return the number of vowels (a, e, i, o, u) in text, in upper or lower case."""
    raise NotImplementedError


def reverse_words(sentence: str) -> str:
    """Return the sentence with its words in reverse order: "a big cat" gives "cat big a"."""
    raise NotImplementedError


def longest_word(sentence: str) -> str:
    """Return the longest word in the sentence. If there is a tie, return the first."""
    raise NotImplementedError


def is_anagram(first: str, second: str) -> bool:
    """Return True if the two words are anagrams once both are turned to lower case."""
    raise NotImplementedError
