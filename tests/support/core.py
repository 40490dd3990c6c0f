"""Small scripts and checks that the core's tests share."""

import asyncio
import json
import random

import anabranch as ab
from anabranch.testing import ScriptedModel


def last(request):
    return request.messages[-1]


def sent(request):
    """All the text of a request."""
    return "\n".join(message.text for message in request.messages)


def request_for(session, **options):
    """The request that an agent would send for this Session."""
    model = ScriptedModel("ok")
    ab.Agent("Read.", model, **options)(session)
    return model.requests[0]


def assert_valid(request):
    """What every provider demands of a request."""
    messages, waiting, ids = request.messages, [], set()
    assert messages[0].role == "user"
    assert messages[-1].role != "assistant"
    for message in messages:
        if message.role == "tool":
            assert message.call.id == waiting.pop(0)
        else:
            assert not waiting
        assert message.text.strip() or message.calls or message.files
        for call in message.calls:
            assert isinstance(json.loads(call.arguments), dict)
            assert call.id not in ids and call.id.isalnum() and len(call.id) == 9
            ids.add(call.id)
            waiting.append(call.id)
    assert not waiting


def shuffled(seed, reply):
    """A model whose replies come back in an order that the seed decides."""
    chance = random.Random(seed)

    async def answer(request):
        for _ in range(chance.randrange(20)):
            await asyncio.sleep(chance.choice([0, 0, 0, 0.0005]))
        return reply(request)

    return ScriptedModel(answer)


def using(*calls, then="done"):
    """A script that makes these calls, and answers once it has their results."""
    return lambda request: then if last(request).role == "tool" else list(calls)
