"""Other builds of the kernels, each run in a child process by replay.cpp: sanitized, modelled, or for another CPU."""

import ctypes
import os
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from attn_cpu_simd.library import ADDRESSES, DTYPES, INSTRUCTION_SETS, LAYER, LAYOUT, NUMBERS, cpu_features, load

TESTS = Path(__file__).parent
SOURCES = TESTS.parent / "csrc"
CXX = os.environ.get("CXX", "g++")
NATIVE = tuple(name for name in INSTRUCTION_SETS if name in cpu_features())


class Build(NamedTuple):
    compiler: str
    flags: str
    instruction_sets: tuple[str, ...]
    emulator: str | None = None
    models_avx512: bool = False


BUILDS = {
    "address": Build(CXX, "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all", NATIVE),
    "thread": Build(CXX, "-O1 -fsanitize=thread", NATIVE[-1:]),
    "clang": Build("clang++", "-O2", NATIVE),
    "avx512_model": Build(
        CXX,
        "-O0 -fsanitize=address -mavx2 -mfma -mf16c -Wno-psabi -Wno-ignored-attributes -Wno-unused-const-variable",
        ("avx512",) if "avx2" in NATIVE else (),
        models_avx512=True,
    ),
    "arm": Build("aarch64-linux-gnu-g++", "-O2 -static", ("portable",), emulator="qemu-aarch64"),
}


def compile_replay(build: Build, folder: Path) -> Path:
    sources = [TESTS / "replay.cpp", *SOURCES.glob("*.cpp")]
    if build.models_avx512:
        sources = [TESTS / "avx512_model.cpp" if each.name == "avx512.cpp" else each for each in sources]
    command = [build.compiler, "-std=c++17", "-pthread", "-Wall", "-Wextra", "-Werror", *build.flags.split()]

    def compile_one(source: Path) -> Path:
        subprocess.run([*command, f"-I{SOURCES}", "-c", source, "-o", folder / f"{source.stem}.o"], check=True)
        return folder / f"{source.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        subprocess.run([*command, *pool.map(compile_one, sources), "-o", folder / "replay"], check=True)
    return folder / "replay"


class Replay:
    """Stands in for the loaded library, and runs every call on one instruction set."""

    def __init__(self, build: Build, program: Path, instruction_set: str) -> None:
        self.attn_cpu_features = load().attn_cpu_features
        self._code = struct.pack("q", INSTRUCTION_SETS.index(instruction_set))
        command = [build.emulator, program] if build.emulator else [program]
        variables = os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)

    def attn_attend(self, problem: bytes, parallel_for: object, threads: int) -> bytes:
        addresses = ADDRESSES.unpack(problem[-ADDRESSES.size :])
        request = [struct.pack("q", threads), self._code, problem[len(self._code) :]]
        for address, count in zip(addresses, byte_counts(problem), strict=True):
            content = ctypes.string_at(address, count) if address else b""
            request += [struct.pack("q", len(content)), content]
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        error = self._receive()
        for address in addresses[3:5]:
            content = self._receive()
            ctypes.memmove(address, content, len(content))
        return error

    def _receive(self) -> bytes:
        count = self.process.stdout.read(8)
        assert count, f"the build died with status {self.process.wait()}"
        return self.process.stdout.read(*struct.unpack("q", count))


def byte_counts(problem: bytes) -> list[int]:
    """From each address of a Problem to the last byte of its tensor."""
    _, _, heads, kv_heads, _, _, size_v, *_ = LAYER.unpack_from(problem)
    layouts = list(LAYOUT.iter_unpack(problem[LAYER.size : LAYER.size + 6 * LAYOUT.size]))
    sequences, spans, nodes, *_ = NUMBERS.unpack_from(problem, LAYER.size + 6 * LAYOUT.size)

    def item_size(layout: tuple[int, ...]) -> int:
        return getattr(torch, DTYPES[layout[0]]).itemsize

    def span(layout: tuple[int, ...]) -> int:
        last = sum((size - 1) * stride for size, stride in zip(layout[1:5], layout[5:], strict=True))
        return (last + 1) * item_size(layout) if all(layout[1:5]) else 0

    q, k, v, mask, table, selected = map(span, layouts)
    rows, offsets = layouts[0][1] * layouts[0][2] * heads, 4 * (sequences + 1)
    out = rows * size_v * item_size(layouts[0])
    return [
        *(q, k, v, out, 4 * rows, mask, 4 * heads, 4 * heads, offsets, offsets, 4 * sequences, table),
        *(selected, 4 * kv_heads, 4 * kv_heads, offsets, 8 * spans, offsets, 12 * nodes),
    ]
