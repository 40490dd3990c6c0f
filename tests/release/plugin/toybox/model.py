"""A model that repeats the last message."""

import anabranch as ab
from anabranch.models import Reply


class Parrot:
    def __init__(self, model):
        self.name = model.spec.partition(":")[2]

    async def complete(self, request, emit):
        text = f"{self.name} heard: {request.messages[-1].text}"
        if emit:
            emit("text", text)
        read = sum(len(message.text.split()) for message in request.messages)
        usage = ab.Usage(requests=1, input_tokens=read, output_tokens=len(text.split()), cost=0.0)
        return Reply(text, usage=usage)
