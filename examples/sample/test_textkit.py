from textkit import count_vowels, is_anagram, longest_word, reverse_words


def test_count_vowels():
    assert count_vowels("anabranch") == 3
    assert count_vowels("Up An Estuary") == 5
    assert count_vowels("") == 0


def test_reverse_words():
    assert reverse_words("streams leave rivers") == "rivers leave streams"
    assert reverse_words("delta") == "delta"


def test_longest_word():
    assert longest_word("a stream rejoins its river") == "rejoins"
    assert longest_word("fork then join") == "fork"


def test_is_anagram():
    assert is_anagram("Stream", "master")
    assert not is_anagram("river", "diver")
    assert not is_anagram("pool", "poll")
