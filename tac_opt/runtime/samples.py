"""Inputs for a model: from an `.npz` file, or random."""

import math
import tokenize
import zipfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, TypeAlias
from urllib.parse import quote

import numpy as np

from tac_opt.base import MIB, Array, InputError, PathLike, reporting
from tac_opt.model import Quantization, Tensor
from tac_opt.schemas.plan import PlannedSignature, Port
from tac_opt.schemas.settings import IO_TYPES
from tac_opt.tflite.containers.zips import ZIP_ERRORS
from tac_opt.transforms.precision.narrow import quantized

MAX_ARRAY_BYTES = 4096 * MIB
MAX_SAMPLES = 100_000
_LONGEST_NAME = 16_000  # characters, of which a zip's 65,535 bytes hold any
# NumPy reads an array's header as Python source.
_ARRAY_ERRORS = (*ZIP_ERRORS, MemoryError, SyntaxError, TypeError, tokenize.TokenError)
Sample: TypeAlias = dict[str, Array]  # by input


def load_samples(
    path: PathLike, signatures: Sequence[PlannedSignature]
) -> tuple[PlannedSignature, list[Sample]]:
    """The signature whose inputs the file names, and each sample of a stack, or the only one.

    A stack that is also one input of a larger batch is called both ways.
    """
    entry, arrays = named_arrays(path, signatures)
    whole = []
    with suppress(InputError):
        whole = [check_inputs(arrays, entry.inputs, str(path))]
    try:
        samples = unstacked(arrays, entry.inputs, str(path))
    except InputError:
        if not whole:
            raise
        return entry, whole
    return entry, samples + whole * (len(samples) > 1)


def named_arrays(
    path: PathLike, signatures: Sequence[PlannedSignature]
) -> tuple[PlannedSignature, Sample]:
    """The first signature whose inputs have the names of the file's arrays, and those arrays."""
    arrays = load_arrays(path)
    entry = next((e for e in signatures if {p.name for p in e.inputs} == {*arrays}), signatures[0])
    return entry, _by_port(arrays, entry.inputs, str(path))


def unstacked(arrays: Sample, ports: Sequence[Port], where: str) -> list[Sample]:
    """Each array holds N samples, along a new first axis or along a batch of 1."""
    columns = {port.name: _column(arrays[port.name], port, where) for port in ports}
    if len(counts := {len(column) for column in columns.values()}) != 1:
        raise InputError(f"{where}: expected equally many samples of each input, not {counts}")
    return [{name: column[n, ...] for name, column in columns.items()} for n in range(counts.pop())]


def as_stored_in(port: Port, array: Array) -> Array:
    """Real values are quantized for a port that has a scale."""
    if array.dtype != np.float32 or port.scale is None or port.dtype not in IO_TYPES:
        return array
    return quantized(array, Quantization.of(port.scale, port.zero_point or 0), port.dtype)


def _column(array: Array, port: Port, where: str) -> Array:
    shape, array = tuple(port.shape), as_stored_in(port, array)
    stacked = ", ".join(map(str, ["N", *(shape[1:] if shape[:1] == (1,) else shape)]))
    expected = f"expected N samples of {_describe_ports([port])}, as {port.dtype}[{stacked}]"
    if not array.size:
        raise InputError(f"{where}: {port.name!r} is empty; {expected}")
    fits = shape in (array.shape, array.shape[1:], (1, *array.shape[1:]))
    _check_fit(array, port, fits, expected, where)
    samples = array.reshape(-1, *shape)
    if len(samples) > MAX_SAMPLES:
        raise InputError(f"{where}: {len(samples):,} samples; the limit is {MAX_SAMPLES:,}")
    return samples


def _check_fit(array: Array, port: Port, shape_fits: bool, expected: str, where: str) -> None:
    dtype = "string" if array.dtype.kind in "SUO" else array.dtype.name
    if not shape_fits or dtype != port.dtype:
        raise InputError(f"{where}: got {array.dtype}{list(array.shape)}; {expected}")


def make_inputs(
    ports: Sequence[Port], path: PathLike | None, random: np.random.Generator
) -> Sample:
    """From the file, if there is one."""
    if path is not None:
        return check_inputs(load_arrays(path), ports, str(path))
    return {port.name: random_array(port.dtype, tuple(port.shape), random) for port in ports}


def known_or_random(tensors: Sequence[Tensor], known: Mapping[Tensor, Array]) -> list[Array]:
    """A value for each tensor. Those that are made up are the same every time."""
    random = np.random.default_rng(0)
    return [known[t] if t in known else random_array(t.dtype, t.shape, random) for t in tensors]


def random_array(dtype: str, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Values that a model is likely to accept."""
    if math.prod(filter(None, shape)) * 8 > 4 * MAX_ARRAY_BYTES:
        raise InputError(f"an input of shape {list(shape)} is too large to make up")
    if dtype == "string":
        return np.full(shape, b"text")
    if dtype not in np.sctypeDict:
        raise InputError(f"cannot make an input of type {dtype}")
    if dtype in ("int8", "uint8", "int16"):
        limits = np.iinfo(dtype)
        return np.asarray(random.integers(limits.min, limits.max, shape, endpoint=True), dtype)
    if np.dtype(dtype).kind in "biu":
        # Wider integers are ids, positions or sizes, of which only the smallest are always valid.
        return np.asarray(random.integers(0, 2, shape), dtype)
    return np.asarray(random.uniform(-1, 1, shape), dtype)


def load_arrays(path: PathLike) -> dict[str, Array]:
    """Those of an `.npz` file, by name."""
    try:
        with reporting(path, "read"), zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
                raise InputError(f"{path}: over {MAX_ARRAY_BYTES // MIB} MiB of arrays; use fewer")
        with np.load(Path(path), allow_pickle=False) as arrays:
            return {name: np.asarray(arrays[name]) for name in arrays.files}
    except InputError:
        raise
    except _ARRAY_ERRORS as error:
        raise InputError(
            f"{path}: not an .npz file of arrays ({error}); write one with numpy.savez"
        ) from None


def load_array(path: Path) -> Array:
    """One of an export's stored values."""
    with reporting(path, "read"), path.open("rb") as file:
        try:
            return np.asarray(np.lib.format.read_array(file, allow_pickle=False))
        except _ARRAY_ERRORS as error:
            raise InputError(f"{path}: not a saved array ({error}); export again") from None


def _describe_ports(ports: Sequence[Port]) -> str:
    return ", ".join(f"{p.name!r} {p.dtype}{p.shape_signature}" for p in ports) or "no input"


def _by_port(arrays: Mapping[str, Array], ports: Sequence[Port], where: str) -> Sample:
    """Checks the names. A lone unnamed array serves a lone input."""
    if list(arrays) == ["arr_0"] and len(ports) == 1:
        return {ports[0].name: arrays["arr_0"]}
    if set(arrays) != {port.name for port in ports}:
        escaped = array_names([port.name for port in ports])
        if set(arrays) == set(escaped.values()):
            return {name: arrays[stored] for name, stored in escaped.items()}
        found = ", ".join(map(repr, arrays)) or "no array"
        raise InputError(f"{where}: has {found}; expected {_describe_ports(ports)}")
    return dict(arrays)


def check_inputs(arrays: Mapping[str, Array], ports: Sequence[Port], where: str) -> Sample:
    """The arrays by port, if their names, types and shapes fit."""
    named, checked = _by_port(arrays, ports, where), {}
    for port in ports:
        array = checked[port.name] = as_stored_in(port, np.asarray(named[port.name]))
        sizes = zip(array.shape, port.shape_signature, strict=False)
        fits = array.ndim == len(port.shape) and all(wanted in (size, -1) for size, wanted in sizes)
        _check_fit(array, port, fits, f"expected {_describe_ports([port])}", where)
    return checked


def save_arrays(arrays: Mapping[str, Array], file: BinaryIO) -> None:
    """Like numpy.savez, which would take an output called `file` for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for array, name in zip(arrays.values(), array_names(arrays).values(), strict=True):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(bytes) if array.dtype == object else array)


def array_names(names: Collection[str]) -> dict[str, str]:
    """What each array is called in an `.npz` file, where its name is also a path.

    A name that a zip cannot hold, or that would unpack outside its folder, is percent-encoded.
    """
    chosen = {name: name for name in names}
    taken = set(names)
    for name in names:
        path = f"{name}.npy"
        is_plain = path.isprintable() and "\\" not in path and not PureWindowsPath(path).drive
        if is_plain and {"", ".", ".."}.isdisjoint(path.split("/")) and len(path) <= _LONGEST_NAME:
            continue
        escaped = quote(name, safe="")[:_LONGEST_NAME]
        while escaped in taken:
            escaped += "_"
        taken.add(escaped)
        chosen[name] = escaped
    return chosen
