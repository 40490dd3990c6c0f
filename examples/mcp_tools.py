"""Give an agent the tools of an MCP server: python examples/mcp_tools.py [QUESTION [COMMAND...]]

The default server tells the time. It needs the `mcp` extra and `pip install mcp-server-time`.
"""

import sys

import anabranch as ab
from anabranch.progress import Progress
from anabranch.tools.mcp import MCP

QUESTION = "What is the current time in the timezone Asia/Tokyo?"

if __name__ == "__main__":
    question, *command = sys.argv[1:] or [QUESTION]
    clock = MCP(["mcp-server-time"], only=["get_current_time"], repeatable=True)
    server = MCP(command) if command else clock
    assistant = ab.Agent("Answer with the help of your tools.", name="assistant", tools=[server])
    try:
        with server, Progress() as progress:
            run = ab.run(assistant, ab.Session(question), on_event=progress)
    except ab.Error as error:
        sys.exit(str(error))
    for chunk in run.result.chunks:
        if chunk.kind == "tool_result":
            print(f"The server said: {chunk.text!r}")
    print(run.result.text)
    # The server has ended, and a replay does not start it again.
    print(f"Replayed: {ab.replay(assistant, run.id).result == run.result}")
