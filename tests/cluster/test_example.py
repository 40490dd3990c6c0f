import os
import re
import subprocess
import sys

from support import ROOT, need
from support.postgres import BIN
from support.provider import provider  # noqa: F401
from support.temporal import PROGRAM


def test_the_local_cluster_runs_the_example(provider):  # noqa: F811
    need((BIN / "initdb").exists(), "postgres")
    need(PROGRAM.exists(), "temporal")
    env = os.environ | {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": "x"}
    start = [sys.executable, ROOT / "scripts/cluster.py"]
    with subprocess.Popen(start, env=env, stdout=subprocess.PIPE, text=True) as cluster:
        try:
            said = "".join(cluster.stdout.readline() for _ in range(4))
            store, address = re.search(r"STORE=(\S+).*--temporal (\S+)", said, re.S).groups()
            env = os.environ | {"ANABRANCH_STORE": store, "ANABRANCH_MODEL": "openai:any"}
            example = [sys.executable, ROOT / "examples/cluster.py", address]
            done = subprocess.run(example, env=env, capture_output=True, text=True)
        finally:
            cluster.terminate()
    assert done.stdout.startswith("Fine.\n5 requests"), done.stderr
    assert (len(provider.requests), cluster.returncode) == (5, 0)
