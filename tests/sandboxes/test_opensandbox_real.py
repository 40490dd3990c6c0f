"""Against the real server. scripts/opensandbox_real.sh starts one and runs this file."""

import os
import subprocess

import pytest

import anabranch as ab
from anabranch.testing.sandboxes import SandboxSuite
from anabranch.tools import shell

IMAGE = os.environ.get("ANABRANCH_TEST_OPENSANDBOX")
pytestmark = pytest.mark.skipif(not IMAGE, reason="Run scripts/opensandbox_real.sh.")


def placement(**options):
    # Its containers share the host's network, and so execd's one port.
    settings = {"network": True, "concurrency": 1, "cpu": 1.5, "memory_mb": 512, **options}
    return ab.Sandbox(f"opensandbox:{IMAGE}", api_key=ab.Secret("opensandbox-test-key"), **settings)


def docker(*arguments):
    return subprocess.check_output(["docker", *arguments], text=True).split()


class TestConformance(SandboxSuite):
    @pytest.fixture
    def sandbox(self):
        return placement()


def test_resources_reach_docker_and_a_dead_container_is_replaced():
    session = shell.call(ab.Session("Go.", sandbox=placement()), command="echo kept >file")
    (container,) = docker("ps", "--quiet")
    limits = docker("inspect", "-f", "{{.HostConfig.Memory}} {{.HostConfig.NanoCpus}}", container)
    assert limits == [str(512 << 20), "1500000000"]
    session = shell.call(session.fork(), command="true")
    assert docker("ps", "--quiet") == [container], "a clean container serves the next branch"
    docker("kill", container)
    assert shell.call(session, command="cat file").output.stdout == "kept\n"


def test_a_server_that_cannot_cut_the_network_off_is_refused():
    with pytest.raises(ab.SandboxError, match="network=True"):
        shell.call(ab.Session("Go.", sandbox=placement(network=False, cpu=1)), command="true")
