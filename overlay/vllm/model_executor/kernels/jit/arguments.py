# SPDX-License-Identifier: Apache-2.0
"""Pack a kernel's arguments by name, from the struct that its CUDA source declares."""

import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_CODES = {"i64": "q", "float": "f", "double": "d"}
_POINTER = "P"


class Struct:
    """Its fields are pointers, i64, float, double or such structs.

    They come before any blank line, so methods may follow one.
    """

    def __init__(self, name: str, source: str) -> None:
        found = re.search(rf"^struct {name} {{\n(.*?)^(}};)?$", source, re.M | re.S)
        if not found:
            raise TypeError(f"{name} is not i64, float, double or a struct of those")
        self.name = name
        self.fields: dict[str, str | Struct] = {}
        body = re.sub("//.*", "", found[1])
        for kind, names in re.findall(r"(?:const )?([\w<>]+)([^;]+);", body):
            for each in names.split(","):
                code = _POINTER if "*" in each else _CODES.get(kind)
                self.fields[re.findall(r"\w+", each)[0]] = code or Struct(kind, source)
        self._packer = struct.Struct("".join(code for _, code in self._leaves()) + "0q")

    def pack(self, values: Mapping[str, Any]) -> np.ndarray:
        """A tensor stands for its address, and None for zeros."""
        return np.frombuffer(self._packer.pack(*self._flatten(values)), np.uint64)

    def amended(self, words: np.ndarray, **values: int) -> np.ndarray:
        """A copy of what `pack` gave, with other values in some fields."""
        paths = (path for path, _ in self._leaves())
        fields = dict(zip(paths, self._packer.unpack(words.tobytes()), strict=True))
        return np.frombuffer(self._packer.pack(*(fields | values).values()), np.uint64)

    def assertions(self) -> str:
        """With which the compiler confirms where each field was taken to be."""
        claims, codes = [f"sizeof({self.name}) == {self._packer.size}"], ""
        for path, code in self._leaves():
            offset = struct.calcsize(codes := codes + code) - struct.calcsize(code)
            claims.append(f"OFFSET({self.name}, {path}) == {offset}")
        return "".join(f"static_assert({each});\n" for each in claims)

    def _leaves(self) -> Iterator[tuple[str, str]]:
        for name, field in self.fields.items():
            if isinstance(field, Struct):
                yield from ((f"{name}.{own}", code) for own, code in field._leaves())
            else:
                yield name, field

    def _flatten(self, values: Mapping[str, Any] | None) -> Iterator[Any]:
        if values is None:
            values = dict.fromkeys(self.fields)
        if wrong := values.keys() ^ self.fields.keys():
            raise TypeError(f"a call and {self.name} differ in {sorted(wrong)}")
        for name, field in self.fields.items():
            value = values[name]
            if isinstance(field, Struct):
                yield from field._flatten(value)
            elif isinstance(value, torch.Tensor):
                if value.is_meta:  # A fault would end the process's use of the GPU.
                    raise TypeError(f"{name} has no memory")
                yield value.data_ptr()
            else:
                yield 0 if value is None else value
