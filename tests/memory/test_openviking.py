from concurrent.futures import ThreadPoolExecutor

import pytest
from support import free_port, openviking
from support.memory_cases import MemoryCases

import anabranch as ab
from anabranch.memory import open_memory
from anabranch.testing.memory import MemorySuite


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with openviking.serving(tmp_path_factory.mktemp("openviking")) as url:
        yield url


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENVIKING_API_KEY", openviking.KEY)


class TestOpenViking(MemorySuite):
    @pytest.fixture
    def backend(self, url):
        return open_memory(url)


class TestCases(MemoryCases):
    @pytest.fixture
    def where(self, url):
        return {"url": url}


def test_separate_clients_do_not_overwrite_each_other(url):
    def add(n):
        return ab.Memory(f"{url}?threshold=0.6{n}", scope="race").add(f"crate {n} shipped")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(add, range(4))) == set(ab.Memory(url, scope="race").facts())


def test_a_wrong_key_is_named_but_not_shown(url, monkeypatch):
    monkeypatch.setenv("OPENVIKING_API_KEY", "not-the-right-key")
    with pytest.raises(ab.Error, match=r"HTTP 401.*OPENVIKING_API_KEY") as caught:
        ab.Memory(url, scope="ada").search("tea")
    assert "not-the-right-key" not in str(caught.value)


def test_a_wrong_path_is_an_error_and_not_an_empty_memory(url):
    with pytest.raises(ab.Error, match="HTTP 404"):
        ab.Memory(f"{url}/elsewhere", scope="ada").search("tea")


def test_no_server():
    with pytest.raises(ab.Error, match="Cannot use the OpenViking memory"):
        ab.Memory(f"openviking+http://127.0.0.1:{free_port()}", scope="ada").add("tea")


@pytest.mark.parametrize(
    "rest", ["", "+ftp://x", "+http://", "+http://x?user=../y", "+http://x?key=1", "+http://k@x"]
)
def test_a_malformed_url_is_refused(rest):
    with pytest.raises(ab.Error, match="HOST:PORT"):
        open_memory(f"openviking{rest or '://x'}")
