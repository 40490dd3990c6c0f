import importlib.util
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import embeddings

import anabranch as ab
from anabranch.memory import _matrix, open_memory
from anabranch.testing.memory import MemorySuite


@pytest.fixture
def endpoint():
    with embeddings.serving() as server:
        yield server


def hosted(endpoint, name="words", **settings):
    return ab.Model(f"openai:{name}", base_url=endpoint.url, **settings)


def texts(facts):
    return [fact.text for fact in facts]


def python(code, *args):
    return subprocess.Popen(
        [sys.executable, "-c", f"import sys, anabranch as ab\n{code}", *map(str, args)],
        stdout=subprocess.PIPE,
        text=True,
    )


class TestWordsOnly(MemorySuite):
    @pytest.fixture
    def backend(self, tmp_path):
        return open_memory(tmp_path, False)


class TestEndpointWithoutNumpy(MemorySuite):
    @pytest.fixture
    def backend(self, tmp_path, endpoint, monkeypatch):
        monkeypatch.setattr(_matrix, "find_spec", lambda name: None)
        return open_memory(tmp_path, hosted(endpoint))


class TestLocalModel(MemorySuite):
    @pytest.fixture
    def backend(self, tmp_path):
        pytest.importorskip("onnxruntime")
        return open_memory(tmp_path, "local")


@pytest.fixture
def memory(tmp_path):
    return ab.Memory(tmp_path / "memory", scope="ada", embeddings=False)


@pytest.mark.parametrize(
    ("fact", "query"),
    [
        ("She was running marathons", "who runs a marathon?"),
        ("Zoë's café opens at 9", "zoe cafe"),
        ("Straße gesperrt", "STRASSE"),
        ("Пётр живёт в Москве", "пётр"),
        ("我的猫叫小白", "猫"),
        ("我用Python写代码", "python"),
        ("東京に住んでいます", "東京"),
        ("서울에서 살아요", "서울"),
        ("मुझे चाय पसंद है", "चाय"),
        ("Will signed it", "Will"),
    ],
)
def test_words_are_found_in_other_forms(memory, fact, query):
    memory.add("The other fact is about nothing")
    memory.add(fact)
    assert texts(memory.search(query)) == [fact]


def test_common_words_match_nothing(memory):
    memory.add("The dog is in the garden")
    assert memory.search("What is the capital of France?") == memory.search("what is it?") == []


def test_any_text_is_stored_and_is_a_query(memory):
    @given(st.text(st.characters(codec=None), min_size=1).filter(str.strip))
    def check(text):
        fact = memory.add(f"marker {text}")
        memory.search(text)
        assert [found.id for found in memory.search(f"marker {text}")] == [fact.id]
        assert memory.forget(fact.id)

    check()


def test_an_answer_gains_from_its_question(memory):
    for turn in [
        "Bo: I repaired the fence.",
        "Cy: Good work.",
        "Cy: The weather has turned.",
        "Cy: Where did you go on holiday?",
        "Bo: Porto, with my sister.",
        "Cy: Lovely.",
        "Cy: See you later.",
        "Bo: Bye.",
    ]:
        memory.add(turn)
    found = texts(memory.search("Where was Bo's holiday?", k=2))
    assert "Bo: Porto, with my sister." in found


def test_an_old_fact_of_common_words_is_found(memory, monkeypatch):
    monkeypatch.setattr("anabranch.memory._ranking._POSTINGS", 20)
    wanted = memory.add("red kettle")
    for n in range(150):
        memory.add(f"{('red box', 'blue kettle')[n % 2]} {n}")
    assert wanted.id in [fact.id for fact in memory.search("red kettle", k=1)]


def test_another_scope_does_not_sway_scores(memory):
    memory.add("green tea")
    memory.add("green hills")
    before = memory.search("green tea")
    for n in range(20):
        memory.scoped("other").add(f"tea {n}")
    assert memory.search("green tea") == before


def test_forget_leaves_no_bytes_on_disk(tmp_path):
    memory = ab.Memory(tmp_path, scope="team", embeddings=False)
    private = memory.scoped("zq7@example.org")
    chance = random.Random(1)
    secret = private.add("diagnosis xq1lupusqx")
    for n in range(300):
        memory.add(f"filler {n} " + "word " * chance.randrange(200))
        if n == 150:
            secret = private.add("diagnosis xq2goutqx", supersedes=secret.id)

    def on_disk():
        return b"".join(path.read_bytes() for path in tmp_path.iterdir())

    assert b"lupusqx" in on_disk()
    assert private.forget(secret.id)
    assert not [word for word in (b"lupusqx", b"goutqx", b"diagnos", b"zq7@") if word in on_disk()]
    assert len(memory.facts()) == 300


def test_processes_write_one_new_folder_at_once(tmp_path):
    code = """
m = ab.Memory(sys.argv[1], scope="all", embeddings=False)
for n in range(40):
    m.add(f"shared {n}")
    own = m.add(f"private {n} of {sys.argv[2]}")
    if n % 10 == 0:
        assert m.forget(own.id)
"""
    writers = [python(code, tmp_path / "new", n) for n in range(4)]
    assert [writer.communicate() and writer.returncode for writer in writers] == [0] * 4
    memory = ab.Memory(tmp_path / "new", scope="all", embeddings=False)
    assert len(memory.facts()) == len(memory.search("shared private", k=500)) == 40 + 4 * 36


@pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs the local extra")
def test_another_process_changes_what_a_paraphrase_finds(tmp_path):
    memory = ab.Memory(tmp_path, scope="ada")
    tea = memory.add("Ada prefers green tea.")
    assert texts(memory.search("favourite beverage")) == [tea.text]
    code = """
m = ab.Memory(sys.argv[1], scope="ada", embeddings=False)
m.add("I am allergic to peanuts")
m.forget(sys.argv[2])
"""
    python(code, tmp_path, tea.id).communicate()
    assert texts(memory.search("Which foods are dangerous?")) == ["I am allergic to peanuts"]
    assert memory.search("favourite beverage") == []


def test_without_the_local_extra_words_still_work(tmp_path):
    code = """
sys.modules.update(onnxruntime=None, numpy=None)
m = ab.Memory(sys.argv[1], scope="ada")
m.add("green tea")
print(len(m.search("tea")), len(m.search("beverage")))
try:
    ab.Memory(sys.argv[1], scope="ada", embeddings="local").search("tea")
except ab.Error as error:
    print(error)
"""
    output = python(code, tmp_path).communicate()[0]
    assert output.startswith("1 0\n")
    assert "[local]" in output


@pytest.mark.parametrize("change", [{"salt": "other"}, {"size": 300}])
def test_another_model_under_the_same_name_indexes_again(tmp_path, endpoint, change):
    old = ab.Memory(tmp_path, scope="ada", embeddings=hosted(endpoint))
    for text in "green tea", "small dog":
        old.add(text)
    vars(endpoint).update(change)
    # Another key gives another back end, as a new process has.
    new = ab.Memory(tmp_path, scope="ada", embeddings=hosted(endpoint, api_key="second-key"))
    endpoint.texts.clear()
    assert texts(new.search("beverage")) == ["green tea"]
    assert texts(new.search("canine")) == ["small dog"]
    assert endpoint.texts.count("green tea") == 1
    assert endpoint.keys[-1] == "Bearer second-key"


@pytest.mark.parametrize(
    ("prefix", "path"),
    [("openai", ""), ("ollama", "/v1"), ("google", "/v1beta/openai")],
)
def test_each_provider_is_asked_at_its_own_path(tmp_path, endpoint, prefix, path):
    model = ab.Model(f"{prefix}:words", base_url=endpoint.url.removesuffix("/v1"), api_key="k")
    ab.Memory(tmp_path, scope="ada", embeddings=model).add("green tea")
    assert (set(endpoint.paths), set(endpoint.keys)) == ({f"{path}/embeddings"}, {"Bearer k"})


def test_threads_embed_each_fact_once(tmp_path, endpoint):
    memory = ab.Memory(tmp_path, scope="ada", embeddings=hosted(endpoint))
    facts = [f"crate {n}" for n in range(30)]
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(memory.add, facts))
    assert sorted(text for text in endpoint.texts if "crate" in text) == sorted(facts)


def test_a_plugin_is_found_by_its_scheme(tmp_path, monkeypatch):
    (tmp_path / "attic.py").write_text(
        "from anabranch.memory._sqlite import SqliteMemory\n"
        "def open(url, embeddings): return SqliteMemory(url.partition('://')[2], False)"
    )
    (info := tmp_path / "attic-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: attic\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[anabranch.memory]\nattic = attic:open\n")
    monkeypatch.syspath_prepend(tmp_path)
    fact = ab.Memory(f"attic+local://{tmp_path}", scope="ada").add("green tea")
    assert ab.Memory(open_memory(tmp_path), scope="ada").facts() == [fact]


def test_a_large_scope_is_searched_through_a_shortlist(monkeypatch):
    np = pytest.importorskip("numpy")
    monkeypatch.setattr(_matrix, "_EXACT", 500)
    monkeypatch.setattr(_matrix, "_SHORTLIST", 100)
    normal = np.random.default_rng(0).standard_normal
    vectors = normal((2000, 100)) + 2  # all leaning one way
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    rows = [(n, vector.astype("<f2").tobytes()) for n, vector in enumerate(vectors)]
    matrix = _matrix.matrix(100)
    for start in range(0, 2000, 400):
        matrix.extend(rows[start : start + 400])
        for n in start, start // 2 + 1, start + 399:
            query = (vectors[n] + normal(100) / 30).tolist()
            assert matrix.nearest(query, 1) == {n: pytest.approx(vectors[n] @ query, abs=0.01)}
            matrix.drop([n])
            assert n not in matrix.nearest(query, 50)


def test_vectors_that_change_size_are_refused(tmp_path, endpoint):
    memory = ab.Memory(tmp_path, scope="ada", embeddings=hosted(endpoint))
    memory.add("green tea")
    endpoint.size = 100
    with pytest.raises(ab.Error, match="changed size"):
        memory.search("tea")


def test_a_model_that_finds_all_texts_alike_still_finds_nothing(tmp_path, endpoint):
    endpoint.bias = 4.0
    memory = ab.Memory(tmp_path, scope="ada", embeddings=hosted(endpoint))
    memory.add("green tea")
    assert memory.search("quantum chromodynamics theory") == []
    assert texts(memory.search("beverage")) == ["green tea"]


@pytest.mark.parametrize(
    "fault",
    [
        (401, {"error": "bad key sk-embedding-key"}),
        (200, {"data": []}),
        (200, {"data": [{"embedding": [0.0] * 512}]}),
        (200, ["nonsense"]),
    ],
)
def test_a_failing_endpoint_loses_no_fact(tmp_path, endpoint, fault):
    model = hosted(endpoint, api_key="sk-embedding-key")
    memory = ab.Memory(tmp_path, scope="ada", embeddings=model)
    endpoint.faults.append((503, {}))
    memory.add("small dog")
    endpoint.faults.append(fault)
    with pytest.raises(ab.Error, match="No embeddings from openai:words") as caught:
        memory.add("green tea")
    assert "sk-embedding-key" not in str(caught.value)
    assert texts(memory.search("beverage")) == ["green tea"]


def test_reading_creates_nothing_and_a_deleted_folder_is_noticed(memory, tmp_path):
    assert memory.search("tea") == memory.facts() == []
    assert not memory.forget("0" * 16)
    assert os.listdir(tmp_path) == []
    memory.add("green tea")
    shutil.rmtree(tmp_path / "memory")
    memory.add("black tea")
    assert texts(memory.search("tea")) == ["black tea"]
    assert (tmp_path / "memory/memory.sqlite").exists()


def test_a_file_that_is_not_ours_is_refused_and_kept(memory, tmp_path):
    memory.add("green tea")
    db = sqlite3.connect(tmp_path / "memory/memory.sqlite", isolation_level=None)
    db.execute("UPDATE memory_format SET version = 99")
    db.close()
    with pytest.raises(ab.Error, match=r"format 99.*Upgrade"):
        ab.Memory(tmp_path / "memory", scope="ada").facts()
    (tmp_path / "memory.sqlite").write_text("my notes" * 100)
    with pytest.raises(ab.Error, match="not a database"):
        ab.Memory(tmp_path, scope="ada", embeddings=False).add("tea")
    assert (tmp_path / "memory.sqlite").read_text() == "my notes" * 100
