"""What stands around a tool call in the embedded model's text."""

CALL = "<tool_call>"
END_CALL = "</tool_call>"
