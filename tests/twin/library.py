"""Builds the twin when its sources have changed, and puts it in the place of the CPU kernels."""

import concurrent.futures
import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import shlex
import subprocess
import types
from pathlib import Path
from unittest import mock

import jax
import jaxlib

from jax_deform._backends import cuda, registry
from jax_deform._backends.cuda import handlers

FOLDER = Path(__file__).parent
ROOT = FOLDER.parent.parent
CSRC = ROOT / "csrc"


class Controls(ctypes.Structure):
    """As in grid.h."""

    _fields_ = (
        ("order", ctypes.c_int64),  # Seeds the order of blocks and threads.
        ("default_stream", ctypes.c_int64),  # Whether handlers get the wrong stream.
        ("vector_atomics", ctypes.c_int64),  # Whether the card has them.
        ("max_windows_per_launch", ctypes.c_int64),
        ("wrong_card", ctypes.c_int64),  # Whether launches report that the build has no code for the card.
        ("launches", ctypes.c_int64),  # Counts kernels, memsets and copies.
        ("busiest_thread", ctypes.c_int64),  # The most lanes that one thread has loaded or stored in one launch.
        ("vector_atomic_bytes", ctypes.c_int64),
        ("vector_atomic_sectors", ctypes.c_int64),  # Those of 32 bytes, counted once for each instruction of a warp.
    )


def handler_sources():
    """All that the handlers need, without the Python module."""
    sources = [*CSRC.glob("common/*.cc"), *CSRC.glob("cuda/**/*.cc"), *CSRC.glob("cuda/**/*.cu")]
    return sorted(set(sources) - {CSRC / "cuda/module.cc"})


def compiler():
    """This folder comes first on the include path, so its cuda/device.h and cub/ replace the real ones."""
    flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-fPIC", "-fvisibility-inlines-hidden"]
    includes = [f"-I{FOLDER}", f"-I{CSRC}", "-isystem", jax.ffi.include_dir()]
    return [*shlex.split(os.environ.get("CXX", "c++")), *flags, *includes]


def _compile(command, path):
    sources = [*FOLDER.glob("*.cc"), *(source for source in handler_sources() if source.name != "handlers.cc")]
    objects = [path.with_name(f"{source.parent.name}-{source.stem}.o") for source in sources]

    def compile_one(source, target):
        subprocess.run([*command, "-c", "-x", "c++", source, "-o", target], check=True)

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, sources, objects))
    unfinished = path.with_suffix(".part")
    subprocess.run([*command, "-shared", *objects, "-o", unfinished], check=True)
    unfinished.rename(path)


def build():
    """The library's name holds a hash of all that went into it."""
    command = compiler()
    digest = hashlib.sha256(repr((command, jaxlib.__version__)).encode())
    for folder in (FOLDER, CSRC / "common", CSRC / "cuda"):
        for source in sorted(path for path in folder.rglob("*") if path.suffix in (".h", ".cc", ".cu", ".cuh")):
            digest.update(source.read_bytes())
    path = ROOT / "build/twin" / f"twin-{digest.hexdigest()[:16]}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # One xdist worker builds, and the others wait.
        if not path.exists():
            _compile(command, path)
    return path


def register(path, platform, prefix=""):
    """Loads a library of the CUDA handlers. Its targets get their usual names after `prefix`."""
    library = ctypes.CDLL(path)
    for target in (handlers.FORWARD, handlers.BACKWARD):
        jax.ffi.register_ffi_target(prefix + target, jax.ffi.pycapsule(getattr(library, target)), platform=platform)
        jax.ffi.register_ffi_target_as_batch_partitionable(prefix + target)
    return library


@functools.cache
def load():
    library = register(build(), "cpu")
    library.twin_controls.restype = ctypes.POINTER(Controls)
    library.twin_plan.restype = ctypes.c_char_p
    library.twin_plan.argtypes = (ctypes.c_char_p, ctypes.c_int, ctypes.c_bool, ctypes.c_int64, ctypes.c_int64)
    return library


@contextlib.contextmanager
def controls():
    """Changes to them last until the end of the block."""
    live = load().twin_controls()
    live[0].launches = live[0].busiest_thread = live[0].vector_atomic_bytes = live[0].vector_atomic_sectors = 0
    saved = Controls.from_buffer_copy(live[0])
    try:
        yield live[0]
    finally:
        live[0] = saved


def plan(attributes, buffers, shard_rank, reproducible, slabs, workspace_bytes):
    """`jax_deform._cuda.plan`, from the same C++."""
    named = {name: ("absent", values) for name, values in attributes.items()} | buffers
    text = "\n".join(" ".join([name, dtype, *map(str, numbers)]) for name, (dtype, numbers) in named.items())
    answer = load().twin_plan(text.encode(), shard_rank, reproducible, slabs, workspace_bytes).decode()
    if answer.startswith("!"):
        raise ValueError(answer[1:])
    name, *words = answer.split()
    return name, dict(zip(words[::2], map(int, words[1::2]), strict=True))


@contextlib.contextmanager
def cuda_lowering(platform):
    """Inside, programs for `platform` get the CUDA back end, even if the CUDA module is not built."""
    with contextlib.ExitStack() as stack:
        stack.callback(jax.clear_caches)
        jax.clear_caches()
        if platform == "cpu" or cuda.problem is not None:
            stack.enter_context(mock.patch.object(handlers, "extension", lambda: types.SimpleNamespace(plan=plan)))
        stack.enter_context(mock.patch.dict(registry.NATIVE, {platform: cuda}))
        stack.enter_context(mock.patch.object(cuda, "problem", None))
        yield
