"""A file past a limit of docs/limits.md is refused by that limit, and not by running out of memory."""

import io
import json
import resource
import struct
import subprocess
import zipfile

import numpy as np
import pytest

WIDTH = 96  # of the built-in model
MIB = 1 << 20


def sparse(path, start, size):
    path.write_bytes(start)
    with path.open("r+b") as file:
        file.truncate(size)


def npy_header(shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, dict(descr="<f4", fortran_order=False, shape=shape))
    return header.getvalue()


def safetensors(path, entries):
    header = json.dumps(entries).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header)


def archive(path, entries):
    """Each entry is some bytes and a number of MiB of zeros after them."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as out:
        for name, (start, zeros) in entries.items():
            with out.open(name, "w") as entry:
                entry.write(start)
                for _ in range(zeros):
                    entry.write(bytes(MIB))


def empty_tensor(shape):
    return dict(dtype="F32", shape=shape, data_offsets=[0, 0])


PAST_A_LIMIT = {
    "header is over 100 MB": lambda path: sparse(path, struct.pack("<Q", 200 * MIB) + b"{", 201 * MIB),
    "header is over 64 KiB": lambda path: sparse(path, b"\x93NUMPY\2\0" + struct.pack("<I", 999 * MIB), 1000 * MIB),
    "over 1398101 rows": lambda path: sparse(path, npy_header((10**7, WIDTH)), 4 * WIDTH * 10**7 + 128),
    "over 256 MiB": lambda path: sparse(path, b"0.5," * 2000, 257 * MIB),
    "nested over 128 deep": lambda path: path.write_text("[" * 10**6),
    "over 30 million values": lambda path: path.write_text("[" + "0," * 31_000_000 + "0]"),
    "over a million columns": lambda path: path.write_text("0," * 10**7),
    "over 16 axes": lambda path: safetensors(path, {"a": empty_tensor([0] * 17)}),
    "over 50,000 tensors": lambda path: safetensors(path, {str(key): empty_tensor([0]) for key in range(50_001)}),
    "50,000 tensors, the limit": lambda path: archive(path, {f"{key}.npy": (b"", 0) for key in range(66_000)}),
    "unpacks to more than 256 MB": lambda path: archive(path, {"a/data.pkl": (b"\x80\2", 250)}),
    "over a million objects": lambda path: archive(path, {"a/data.pkl": (b"\x80\2" + b"]" * 10**7, 0)}),
    "over four million operations": lambda path: archive(path, {"a/data.pkl": (b"\x80\2" + b"N0" * 10**7, 0)}),
}


@pytest.fixture
def run_in_little_memory(build):

    def run(file):
        return subprocess.run(
            [build / "bin" / "genscope-cli", "run", "--embeds", file, "--max-new-tokens", "1"],
            capture_output=True,
            text=True,
            timeout=300,
            env={"OMP_NUM_THREADS": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (256 * MIB, 256 * MIB)),
        )

    return run


@pytest.mark.parametrize("says", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused(run_in_little_memory, tmp_path, says):
    PAST_A_LIMIT[says](tmp_path / "file")
    done = run_in_little_memory(tmp_path / "file")
    (tmp_path / "file").unlink()
    assert done.returncode == 2
    assert says in done.stderr


def test_an_npz_is_unpacked_only_as_far_as_its_array(run_in_little_memory, tmp_path):
    archive(tmp_path / "a.npz", {"rows.npy": (npy_header((2, WIDTH)), 300)})
    done = run_in_little_memory(tmp_path / "a.npz")
    assert done.returncode == 0, done.stderr


def test_a_config_past_its_limit_is_refused(cli, tmp_path):
    sparse(tmp_path / "config.json", b"{", 33 * MIB)
    assert "over 32 MiB" in cli("inspect", tmp_path, status=2)
