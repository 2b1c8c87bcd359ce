"""A GGUF file, or the several files that one was split into."""

import functools
import re
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ..base.errors import InputError
from .stored import Array, Stored

Kind = gguf.GGUFValueType
SPLIT = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


class CheckedReader(gguf.GGUFReader):
    """The makers' reader goes on past a file's end, and takes a quarter of a minute over a large vocabulary."""

    def __init__(self, path: Path) -> None:
        self.arrays: dict[int, list[Any]] = {}  # by where they end
        super().__init__(path)

    def _require(self, end: int) -> None:
        if end > len(self.data):
            raise EOFError(end)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != Kind.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = Kind(self._get(orig_offs, np.uint32)[0]), int(self._get(orig_offs + 4, np.uint64)[0])
        at = orig_offs + 12
        self._require(at + count)
        if kind == Kind.ARRAY:
            raise ValueError("it has an array of arrays, which llama.cpp does not read")
        values: list[Any] = []
        if kind == Kind.STRING:
            data, size = self.data.data, struct.Struct(f"{'<>'[self.endianess]}Q")
            for _ in range(count):
                self._require(at + 8)
                begin, at = at + 8, at + 8 + size.unpack_from(data, at)[0]
                values.append(str(data[begin:at], "utf-8", "replace"))
            self._require(at)
        else:
            numbers = self._get(at, self.gguf_scalar_to_np[kind], count)
            values, at = numbers.tolist(), at + numbers.nbytes
        self.arrays[at] = values
        return at - orig_offs, [np.array([at])], [0], [Kind.ARRAY]

    def value_of(self, field: gguf.ReaderField) -> Any:
        if field.types[0] == Kind.STRING:
            return str(field.parts[-1].tobytes(), "utf-8", "replace")
        value = field.parts[-1].tolist()[0]
        if field.types[0] == Kind.FLOAT32:
            return float(str(np.float32(value)))  # the shortest number that rounds to it
        return self.arrays[value] if field.types[0] == Kind.ARRAY else value


def read_checked(path: Path) -> tuple[dict[str, Any], list[Stored]]:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(path, "it is not a GGUF file, because it does not start with the letters GGUF")
        reader = CheckedReader(path)
    except InputError:
        raise
    except OSError as error:
        raise InputError(path, error.strerror or str(error)) from None
    except EOFError as error:
        size = path.stat().st_size
        raise InputError(
            path,
            f"the file is cut short or damaged: it has {size:,} bytes, and its header points to byte {error.args[0]:,}",
        ) from None
    except (ValueError, KeyError, IndexError, OverflowError, TypeError) as error:
        raise InputError(path, f"its header is damaged, or newer than the gguf package: {error}") from None
    if reader.byte_order != "I":
        raise InputError(path, "it was written for a processor with the other byte order")
    end = 0
    for tensor in sorted(reader.tensors, key=lambda each: each.data_offset):
        if tensor.data_offset < end:
            raise InputError(path, f"its header is damaged: {tensor.name} overlaps the tensor before it")
        end = tensor.data_offset + tensor.n_bytes
    values = {name: reader.value_of(field) for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return values, [stored_from(path, each) for each in reader.tensors]


def stored_from(path: Path, tensor: gguf.ReaderTensor) -> Stored:
    shape, kind, offset = tuple(map(int, reversed(tensor.shape))), tensor.tensor_type, tensor.data_offset
    block, size = gguf.GGML_QUANT_SIZES[kind]
    columns = shape[-1] if len(shape) > 1 else 1
    read = functools.partial(dequantised, path, tensor.name, kind, offset, columns)
    return Stored(tensor.name, shape, kind.name, 8 * size / block, read)


def dequantised(path: Path, name: str, kind: Any, offset: int, columns: int, begin: int, end: int) -> Array:
    block, size = gguf.GGML_QUANT_SIZES[kind]
    first, last = begin * columns // block, -(-end * columns // block)
    # Read, and not mapped, so that the pages do not stay in this process.
    data = np.fromfile(path, np.uint8, (last - first) * size, offset=offset + first * size)
    if len(data) < (last - first) * size:
        raise InputError(path, "the file became shorter while it was read")
    # The makers' code works on 16 lines at a time, which is fastest where those fit the processor's cache.
    line = size * np.gcd(last - first, max(8192 // block, 1))
    try:
        with np.errstate(all="ignore"):
            values = gguf.dequantize(data.reshape(-1, line), kind)
    except NotImplementedError:
        raise InputError(path, f"the gguf package cannot read {name}, whose type is {kind.name}") from None
    return values.reshape(-1)[begin * columns - first * block :][: (end - begin) * columns]


class GgufFile:
    def __init__(self, path: Path) -> None:
        split = SPLIT.search(path.name)
        count = int(split[1]) if split else 0
        names = [SPLIT.sub(f"-{number:05}-of-{count:05}.gguf", path.name) for number in range(1, count + 1)]
        self.files = [path.with_name(name) for name in names] or [path]
        self.path = self.files[0]
        self.values, tensors = read_checked(self.path)
        if len(self.files) != (due := self.values.get("split.count") or 1):
            raise InputError(path, f"it is one of {due} parts, whose names must end like -00001-of-{due:05}.gguf")
        tensors += [tensor for file in self.files[1:] for tensor in read_checked(file)[1]]
        self.tensors = {each.name: each for each in tensors}
        self.architecture = str(self.values.get("general.architecture", ""))
        if self.values.get("general.type") == "adapter":
            raise InputError(path, "it holds a LoRA adapter, and not a model")
        self.layers = self.own("block_count")
        if "token_embd.weight" not in self.tensors or type(self.layers) is not int:
            raise InputError(path, "it holds no language model, because it lacks token_embd.weight or a block_count")
        if self.layers > len(tensors):
            raise InputError(path, f"its header is damaged: it has {self.layers} layers in {len(tensors)} tensors")

    def own(self, key: str, default: Any = None) -> Any:
        """A setting of the model's architecture."""
        return self.values.get(f"{self.architecture}.{key}", default)

    def of_tokenizer(self, key: str, default: Any = None) -> Any:
        return self.values.get(f"tokenizer.ggml.{key}", default)
