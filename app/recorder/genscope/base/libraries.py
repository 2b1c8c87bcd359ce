"""The one list of the libraries that the recorder knows. It imports none of them.

Their versions are recorded, and their frames and hooks are not taken for the program's own.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Server:
    name: str
    module: str  # the server is tapped once this has been imported
    adapter: str  # a module of `adapters`, whose `tap(output, module)` gives something to `close()`

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


SERVERS = (
    Server("vLLM", "vllm.v1.worker.gpu.model_runner", "vllm.runner"),
    Server("SGLang", "sglang.srt.managers.scheduler", "sglang.scheduler"),
    Server("llama.cpp", "llama_cpp._ctypes_extensions", "llama_cpp"),  # that module then loads the libraries
)
# The libraries of models, each with the module of `adapters` whose `LIBRARY` describes them.
MODEL_LIBRARIES = {"transformers": "transformers.library"}

PACKAGES = ("torch", *MODEL_LIBRARIES, "accelerate", "peft", *(server.package for server in SERVERS))
