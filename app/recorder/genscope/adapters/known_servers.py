"""The inference servers that can be recorded. This imports neither them nor torch."""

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
)
