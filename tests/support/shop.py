"""The application of `hosted.py` under plain uvicorn, with a model that does as it is told."""

import json
import os
import socket
import subprocess
import sys

import httpx

from support.desk import stall
from support.provider import Raw, Say
from support.service import AUTH, Service


class Shop(Service):
    """A message is the name of a tool and its JSON arguments, `slow`, or anything to echo."""

    def __init__(self, folder, store=None):
        super().__init__(folder, store)
        self.model.answer = self._answer
        self.is_down = False
        self.stalls = True

    def _answer(self, request):
        last = request.body["messages"][-1]
        said = str(last["content"]).split("\n")[-1]
        tool, _, arguments = said.partition(" ")
        if last["role"] == "tool":
            if self.is_down:
                return Raw({"error": {"message": "BACKSTAGE"}}, 400)
            return Say("Done.")
        if arguments.startswith("{"):
            return Say("On it.", calls=[(tool, arguments)])
        if said in ("slow", "left") and self.stalls:
            return stall(self.model)
        return Say(f"Echo {json.dumps(last['content'])[:200] if ' ' in said else said}.")

    def host(self, factory="in_fastapi", **env):
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            open(self.folder / "log", "a") as log,
        ):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            command = [sys.executable, "-m", "uvicorn", "--factory", f"support.hosted:{factory}"]
            self.process = subprocess.Popen(
                [*command, "--fd", str(listener.fileno()), "--no-access-log"],
                cwd=self.folder,
                env=os.environ | self.env | {"ANABRANCH_STORE": self.store} | env,
                pass_fds=[listener.fileno()],
                stderr=log,
            )
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/agent"
        self.http = httpx.Client(base_url=self.url, headers=AUTH, timeout=120, trust_env=False)
        self._started.append((self.process, self.http))
        return self
