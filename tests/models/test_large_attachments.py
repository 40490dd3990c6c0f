"""An attachment that is too large for a model does not stop a run."""

import io

import pytest
from PIL import Image
from support.provider import APIS, Raw, Say
from support.refusals import attachments_of, strict

import anabranch as ab
from anabranch.testing import ScriptedModel, call

BOOK = ab.File(b"word " * 4000, name="book.txt")
NOTE = ab.File(b"Remember the milk.", name="note.txt")
LEFT_OUT = b"'book.txt' is too large"


def window(size, words="prompt is too long"):
    refusal = Raw({"error": {"message": words}}, 400)
    return lambda request: refusal if len(request.raw) > size else Say("Fine.")


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("view", [None, ab.View()])
def test_a_file_that_overflows_the_window_goes_by_its_name(provider, api, view, caplog):
    provider.answer = window(10_000)
    agent = ab.Agent("Read.", provider.model(api), view=view)
    chat = agent(ab.Session("Read these.", BOOK, NOTE)).say("I am Ada.")
    run = ab.run(agent, agent(chat).say("Who am I?"))
    sent = provider.requests[-1].raw
    assert LEFT_OUT in sent and b"the milk" in sent and b"I am Ada." in sent
    assert len(provider.requests) == 6 and "only the name of 'book.txt'" in caplog.text
    assert ab.replay(agent, run.id).result == run.result
    assert run.result.chunks[0].files == (BOOK, NOTE)


def test_a_text_over_the_limit_for_a_string_goes_by_its_name(provider):
    provider.answer = window(10_000, "Invalid 'input[0].content': string too long.")
    ab.Agent("Read.", provider.model())(ab.Session("Read.", BOOK))
    assert LEFT_OUT in provider.requests[-1].raw


def test_a_tool_s_file_is_refused_once_in_a_tool_loop():
    refused = []

    def reply(request):
        if any(message.files for message in request.messages):
            refused.append(request)
            raise ab.ContextOverflow("Too long.")
        return call("fetch") if len(request.messages) < 7 else "Fine."

    fetch = ab.tool(lambda: BOOK, name="fetch")
    assert ab.Agent("Go.", ScriptedModel(reply), tools=[fetch])(ab.Session("Go.")).text == "Fine."
    assert len(refused) == 1


def test_a_file_that_would_fit_stays(provider):
    provider.answer = window(30_000)
    chat = ab.Session("Hello.")
    for number in range(15):
        chat = chat.say(f"{number} " * 400)
    ab.Agent("Read.", provider.model(), view=ab.View())(chat.say("Read.", BOOK))
    assert BOOK.data in provider.requests[-1].raw
    with pytest.raises(ab.ContextOverflow):
        ab.Agent("Read.", provider.model())(chat.say("x" * 9000).say("Read.", BOOK))


def test_a_fallback_with_a_larger_window_gets_the_file(provider):
    provider.script = [Raw({"error": {"message": "prompt is too long"}}, 400), Say("Fine.")]
    model = provider.model(fallbacks=[provider.model("messages")])
    ab.Agent("Read.", model)(ab.Session("Read.", BOOK))
    assert BOOK.data in provider.requests[-1].raw


def picture(height, format="PNG"):
    data = io.BytesIO()
    Image.new("L", (8, height)).save(data, format)
    return ab.File(data.getvalue())


@pytest.mark.parametrize("spec", ["anthropic:claude-opus-4-6", "bedrock:claude-haiku-4-5"])
@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_only_an_image_past_the_limit_in_pixels_is_left_out(provider, spec, format):
    provider.answer = strict(spec.partition(":")[2])
    small = [picture(8000 - number, format) for number in range(9)]
    ab.Agent("Look.", provider.model(spec))(ab.Session("Look.", picture(8001, format), *small))
    assert [data for _, data in attachments_of(provider.last)] == [file.data for file in small]
    assert len(provider.requests) == 2


def test_of_many_large_images_the_last_twenty_are_sent(provider):
    provider.answer = strict("claude")
    shots = [picture(2001 + number) for number in range(23)]
    ab.Agent("Look.", provider.model("messages"))(ab.Session("Look.", *shots))
    assert [data for _, data in attachments_of(provider.last)] == [file.data for file in shots[3:]]
