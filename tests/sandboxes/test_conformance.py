import pytest
from support.confinement import require

import anabranch as ab
from anabranch.testing.sandboxes import SandboxSuite


class TestLocal(SandboxSuite):
    @pytest.fixture(params=["bubblewrap", "landlock", "unconfined"])
    def sandbox(self, request):
        require(request.param)
        return ab.Sandbox(f"local:{request.param}")
