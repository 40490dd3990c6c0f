"""A text attachment reaches the model the same in whichever Unicode encoding it was saved."""

import pytest
from support.core import using
from support.provider import APIS

import anabranch as ab
from anabranch.testing import ScriptedModel, call

TEXT = "name;city\r\nÅsa;東京 😀\r\n"


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("name", ["people.csv", "people"])
def test_every_encoding_is_sent_alike(provider, api, name):
    saved = [
        f"\ufeff{TEXT}".encode(one) for one in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")
    ]
    for data in (TEXT.encode(), *saved):
        ab.Agent("Read.", provider.model(api))(ab.Session("See.", ab.File(data, name=name)))
        assert repr(f":\n{TEXT}")[1:-1] in repr(provider.last)


def test_a_secret_is_scrubbed_from_a_file_in_utf_16():
    secret = ab.Secret("kept-in-utf-16")
    export = ab.tool(lambda: ab.File(f"is {secret.reveal()}".encode("utf-16")), name="export")
    done = ab.Agent("Go.", ScriptedModel(using(call("export"))), tools=[export])(ab.Session("Go."))
    assert done.chunks[-2].files[0].data.decode("utf-16") == "is [secret]"
