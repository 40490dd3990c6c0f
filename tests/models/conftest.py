from support.llama_server import llama_server
from support.provider import provider

__all__ = ["llama_server", "provider"]
