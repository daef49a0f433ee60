"""The distribution's libbpf, through ctypes. What it loads is handed on as plain descriptors."""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from pathlib import Path

OBJECT = Path(__file__).with_name("probes.bpf.o")
SONAME = "libbpf.so.1"

_RINGBUF, _TRACE_ITER = 27, 28
_LOG_BYTES = 1 << 22  # with too little room, older kernels report that and not their objection

# The result, then the parameters.
_PROTOTYPES: dict[str, tuple[type, ...]] = {
    "libbpf_set_print": (c_void_p, c_void_p),
    "libbpf_num_possible_cpus": (c_int,),
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (c_int, c_void_p),
    "bpf_object__next_map": (c_void_p, c_void_p, c_void_p),
    "bpf_object__next_program": (c_void_p, c_void_p, c_void_p),
    "bpf_map__name": (c_char_p, c_void_p),
    "bpf_map__fd": (c_int, c_void_p),
    "bpf_map__reuse_fd": (c_int, c_void_p, c_int),
    "bpf_program__name": (c_char_p, c_void_p),
    "bpf_program__fd": (c_int, c_void_p),
    "bpf_program__set_autoload": (c_int, c_void_p, c_bool),
    "bpf_program__set_expected_attach_type": (c_int, c_void_p, c_int),
    "bpf_program__set_log_buf": (c_int, c_void_p, c_void_p, c_size_t),
    "bpf_map_create": (c_int, c_int, c_char_p, c_uint, c_uint, c_uint, c_void_p),
    "bpf_map_lookup_elem": (c_int, c_int, c_char_p, c_void_p),
    "bpf_map_update_elem": (c_int, c_int, c_char_p, c_char_p, c_uint64),
    "bpf_map_delete_elem": (c_int, c_int, c_char_p),
    "bpf_raw_tracepoint_open": (c_int, c_char_p, c_int),
    "bpf_link_create": (c_int, c_int, c_int, c_int, c_void_p),
    "bpf_iter_create": (c_int, c_int),
}


@cache
def library() -> ctypes.CDLL:
    """Raises OSError where it is not installed."""
    loaded = ctypes.CDLL(SONAME, use_errno=True)
    for name, (result, *parameters) in _PROTOTYPES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, parameters
    loaded.libbpf_set_print(None)
    return loaded


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


class Map:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def get(self, key: bytes, size: int) -> bytes | None:
        value = ctypes.create_string_buffer(size)
        if (result := library().bpf_map_lookup_elem(self.fd, key, value)) == -errno.ENOENT:
            return None
        _checked(result)
        return value.raw

    def put(self, key: bytes, value: bytes) -> None:
        _checked(library().bpf_map_update_elem(self.fd, key, value, 0))

    def discard(self, key: bytes) -> None:
        if (result := library().bpf_map_delete_elem(self.fd, key)) != -errno.ENOENT:
            _checked(result)


def load(names: tuple[str, ...], maps: dict[str, Map], attach_type: int | None = None) -> dict[str, int]:
    """Loads these programs over `maps`, which the first load fills."""
    lib, log = library(), ctypes.create_string_buffer(_LOG_BYTES)
    if not (opened := lib.bpf_object__open_file(bytes(OBJECT), None)):
        _checked(-ctypes.get_errno())
    with ExitStack() as stack:
        stack.callback(lib.bpf_object__close, opened)
        programs, declared = dict(_parts(opened, "program")), dict(_parts(opened, "map"))
        for name, program in programs.items():
            lib.bpf_program__set_autoload(program, name in names)
            lib.bpf_program__set_log_buf(program, log, len(log))
            if attach_type is not None and name in names:
                lib.bpf_program__set_expected_attach_type(program, attach_type)
        for name, existing in maps.items():
            _checked(lib.bpf_map__reuse_fd(declared[name], existing.fd))
        if result := lib.bpf_object__load(opened):
            # The verifier's log ends with its objection, and then a line of statistics.
            objection = log.value.decode(errors="replace").splitlines()[-2:-1]
            raise OSError(-result, ": ".join([os.strerror(-result), *objection]))
        with ExitStack() as copies:

            def copy(fd: int) -> int:
                copies.callback(os.close, twin := os.dup(fd))
                return twin

            loaded = {name: copy(lib.bpf_program__fd(programs[name])) for name in names}
            maps |= {name: Map(copy(lib.bpf_map__fd(each))) for name, each in declared.items() if name not in maps}
            copies.pop_all()
        return loaded


def _parts(opened: int, kind: str) -> Iterator[tuple[str, int]]:
    following, name_of = getattr(library(), f"bpf_object__next_{kind}"), getattr(library(), f"bpf_{kind}__name")
    part = None
    while part := following(opened, part):
        yield name_of(part).decode(), part


def create_ring(size: int) -> int:
    return _checked(library().bpf_map_create(_RINGBUF, b"attachd", 0, 0, size, None))


def attach_tracepoint(program: int) -> int:
    """By its BTF type, which needs no tracefs."""
    return _checked(library().bpf_raw_tracepoint_open(None, program))


def attach_iterator(program: int) -> int:
    return _checked(library().bpf_link_create(program, 0, _TRACE_ITER, None))


def iterate(link: int) -> bytes:
    with open(_checked(library().bpf_iter_create(link)), "rb", buffering=0) as output:
        return b"".join(iter(lambda: os.read(output.fileno(), 1 << 16), b""))


def possible_cpus() -> int:
    return _checked(library().libbpf_num_possible_cpus())
