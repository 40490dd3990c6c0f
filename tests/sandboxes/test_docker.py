"""Against real engines, which these tests start."""


import pytest
from support.engines import IMAGE, Engine, until

import anabranch as ab
from anabranch.sandboxes._pool import close_pools
from anabranch.testing.sandboxes import SandboxSuite
from anabranch.tools import shell


@pytest.fixture(scope="module", params=["docker", "podman"])
def engine(request):
    with Engine(request.param) as engine, pytest.MonkeyPatch.context() as patch:
        for name, value in engine.env.items():
            patch.setenv(name, value)
        yield engine
        close_pools()
        until(lambda: not engine.containers())


def placement(engine, image=IMAGE, **options):
    return ab.Sandbox(f"docker:{image}", engine=engine.name, **{"concurrency": 2, **options})


def start(engine, files=None, **options):
    return ab.Session("Go.", files=files, sandbox=placement(engine, **options))


def out(session, command):
    result = shell.call(session, command=command).output
    assert result.exit_code == 0, result
    return result.stdout


class TestConformance(SandboxSuite):
    @pytest.fixture
    def sandbox(self, engine):
        return placement(engine)
