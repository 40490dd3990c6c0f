"""schemathesis against the service's own description, the viewer's routes included."""

import json
import os
import re
import subprocess
import sys

from support.service import TOKEN, Service

# Made-up ids would find nothing but 404s, so most requests are aimed at runs that exist.
HOOKS = """
import itertools, json, os
import schemathesis

runs = itertools.cycle([*json.loads(os.environ["RUNS"]), None])

@schemathesis.hook
def before_call(context, case, kwargs):
    if case.path.endswith("/events"):
        case.query = {**(case.query or {}), "follow": "false"}
    if (run := next(runs)) is not None and not case.path.endswith("/cancel"):
        for place in (case.path_parameters, case.query):
            if isinstance(place, dict):
                place.update({name: run[name] for name in run if name in place})
"""
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"


def test_no_request_gives_a_server_error(tmp_path):
    with Service(tmp_path) as service:
        service.start()
        runs = []
        for prompt, status in [("ask", "paused"), ("pay 1", "paused")] * 2 + [
            ("book a", "done"),
            ("fail", "failed"),
        ]:
            id = service.begin(prompt)
            items = [item["id"] for item in service.rest(id, status)["pending"]]
            runs.append({"id": id, "run": id} | ({"item": items[0]} if items else {}))
        (tmp_path / "hooks.py").write_text(HOOKS)
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis as s; s()"]
        command += ["run", f"{service.url}/openapi.json", "-H", f"Authorization: Bearer {TOKEN}"]
        command += ["--checks", f"{CHECKS},response_schema_conformance", "--max-redirects", "0"]
        command += ["--phases", "coverage,fuzzing", "--seed", os.environ.get("FUZZ_SEED", "1")]
        command += ["--max-examples", os.environ.get("FUZZ_EXAMPLES", "12"), "--no-shrink"]
        command += ["--generation-database", "none", "--suppress-health-check", "all"]
        env = {"SCHEMATHESIS_HOOKS": "hooks", "SCHEMATHESIS_TELEMETRY": "false", "NO_PROXY": "*"}
        env |= {"PYTHONPATH": str(tmp_path), "RUNS": json.dumps(runs)}
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True
        )
        print(done.stdout)
        assert done.returncode == 0, done.stderr
        assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 500
        assert service.http.get("/health/ready").status_code == 200
