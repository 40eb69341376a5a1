# SPDX-License-Identifier: Apache-2.0
"""Declare a file of CUDA kernels: its constants here, its arguments in the source."""

import functools
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from vllm.model_executor.kernels.jit.arguments import Struct
from vllm.overlay.device import Device, current_device
from vllm.overlay.rehearsal import REHEARSAL, Rehearsed

if TYPE_CHECKING:
    from vllm.model_executor.kernels.jit.nvrtc import Program

CPP_TYPES = {
    torch.bfloat16: "Bf16",
    torch.float16: "Fp16",
    torch.float32: "float",
    torch.float8_e4m3fn: "E4m3",
    torch.float8_e8m0fnu: "E8m0",
    torch.int32: "int",
    torch.int64: "i64",
}
# Their headers are on every kernel's include path.
SHARED = (Path(__file__).parent, Path(__file__).parents[1] / "gemv")


class Kernels(ABC):
    """A subclass is a frozen dataclass. Equal values share one binary."""

    file: ClassVar[Path]
    # The headers that `constants` may name types of.
    headers: ClassVar[tuple[str, ...]] = ()
    # The structs that the kernels take.
    structs: ClassVar[tuple[str, ...]] = ("Arguments",)

    @abstractmethod
    def constants(self) -> dict[str, object]:
        """Names that start with k are values. Others are types, or structs of both."""

    @classmethod
    def directories(cls) -> tuple[Path, ...]:
        return *SHARED, cls.file.parent

    def source(self) -> str:
        includes = "".join(f"#include <{n}.cuh>\n" for n in ("ptx", *self.headers))
        checks = "".join(each.assertions() for each in _structs(type(self)).values())
        declared = _declare(self.constants())
        return f"{includes}{declared}#include <{self.file.name}>\n{checks}"

    def program(self) -> "Program | Rehearsed":
        """Compiled for this GPU. Nothing needs CUDA until this is called."""
        program = _program(self)
        return Rehearsed(program, _recipe(self)) if REHEARSAL.is_on else program

    def pack(self, struct: str = "Arguments", /, **values: Any) -> np.ndarray:
        """For `Program.launch`. A struct inside it takes a dict."""
        REHEARSAL.note(values)
        return _structs(type(self))[struct].pack(values)

    def amended(self, words: np.ndarray, **values: int) -> np.ndarray:
        """Packed `Arguments`, with other values in some fields."""
        return _structs(type(self))["Arguments"].amended(words, **values)


@functools.cache
def _program(kernels: Kernels) -> "Program":
    from vllm.model_executor.kernels.jit import nvrtc

    return nvrtc.Program(*_recipe(kernels))


def _recipe(kernels: Kernels) -> tuple[str, tuple[Path, ...], Device]:
    return kernels.source(), kernels.directories(), current_device()


@functools.cache
def _structs(kind: type[Kernels]) -> dict[str, Struct]:
    headers = (d / f"{name}.cuh" for d in kind.directories() for name in kind.headers)
    files = kind.file, *headers, *sorted(kind.file.parent.glob("*.cuh"))
    text = "".join(f.read_text("utf-8") for f in files if f.exists())
    return {name: Struct(name, text) for name in kind.structs}


def _declare(constants: dict[str, object]) -> str:
    def line(name: str, value: Any) -> str:
        if isinstance(value, dict):
            return f"struct {name} {{\n{_declare(value)}}};\n"
        if not name.startswith("k"):
            return f"using {name} = {CPP_TYPES.get(value, value)};\n"
        if isinstance(value, str):
            return f"static constexpr auto {name} = {value};\n"
        kind = type(value).__name__
        return f"static constexpr {kind} {name} = {str(value).lower()};\n"

    return "".join(line(*each) for each in constants.items())
