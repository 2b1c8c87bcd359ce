"""Records the lesson on a stale state slot: vLLM serves the demo model, with a bug put in.

usage: record_server_lesson.py, in a Python that has a working vLLM
"""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

RESOURCES = Path(__file__).resolve().parent.parent
TRACE = RESOURCES / "lessons" / "server" / "stale-state-slot.gstrace"
# Three run at once, so each later one takes over what an earlier one has left.
REQUESTS = [
    ("Once upon a time", 7),
    ("One day, Mia went to the", 3),
    ("There was a little", 9),
    ("Tom and his dog", 5),
    ("Once upon a time, there was", 4),
]


def serve() -> None:
    import vllm
    from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadataBuilder as Builder

    engine = vllm.LLM(
        str(RESOURCES / "demo"),
        dtype="float32",
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=64,
        max_num_seqs=3,
        max_num_batched_tokens=64,
        num_gpu_blocks_override=12,
        kv_cache_memory_bytes=1 << 22,
        kernel_config={"enable_jit_warmup": False},
    )
    build = Builder.build

    def build_with_bug(*args: Any, **kwargs: Any) -> Any:
        metadata = build(*args, **kwargs)
        if metadata.has_initial_states_p is not None:
            metadata.has_initial_states_p.fill_(True)
            metadata.prep_initial_states = True
        return metadata

    Builder.build = build_with_bug
    settings = [vllm.SamplingParams(temperature=0, max_tokens=count) for _, count in REQUESTS]
    engine.generate([prompt for prompt, _ in REQUESTS], settings)


def record() -> None:
    TRACE.parent.mkdir(exist_ok=True)
    subprocess.run([sys.executable, "-m", "genscope", "record", "-o", TRACE, __file__, "serve"], check=True)
    # The paths are those of one machine.
    with closing(sqlite3.connect(TRACE)) as trace:
        trace.executescript("""
            UPDATE session SET info = json_remove(info, '$.command', '$.script');
            UPDATE models SET info = json_set(info, '$.path', '', '$.name', 'built-in demo');
            UPDATE requests SET info = json_remove(info, '$.source');
            UPDATE details SET info = json_remove(info, '$.source');
            VACUUM""")


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else record()
