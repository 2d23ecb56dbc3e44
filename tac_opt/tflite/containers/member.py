"""What the formats of container have in common."""

from collections.abc import Callable
from dataclasses import dataclass

from tac_opt.base.files import MIB

MAX_MEMBERS = 10_000
MAX_INDEX_BYTES = 4 * MIB  # of one container's list of members
MAX_UNPACKED_BYTES = 1024 * MIB
HEAD_BYTES = 64  # enough to tell a file's format

DAMAGED = "export or download it again"
_UNPACK_IT = "unpack the model yourself, and give its path"


class ContainerError(Exception):
    """A cause and its remedy. Whoever opened the container adds its name."""

    def __init__(self, cause: str, remedy: str = _UNPACK_IT) -> None:
        super().__init__(f"{cause}; {remedy}")


@dataclass(frozen=True)
class Member:
    """One file in a container. Listing it unpacks nothing."""

    name: str  # as stored
    position: int  # among the container's entries, whose names may repeat
    head: Callable[[], bytes]  # its first bytes; none if they cannot be read
    load: Callable[[], memoryview]
    is_called_model: bool  # by the container, whatever its bytes are
    backend_constraint: str = ""  # the only backends that may run it, such as "cpu, gpu"


@dataclass
class Allowance:
    """The limits hold for a file as a whole, or nesting would multiply them."""

    members: int = 0
    unpacked: int = 0

    def count(self, members: int) -> None:
        self.members += members
        if self.members > MAX_MEMBERS:
            raise ContainerError(f"too many members: the limit is {MAX_MEMBERS:,}")

    def unpack(self, size: int) -> None:
        if self.unpacked + size > MAX_UNPACKED_BYTES:
            others = f", after {self.unpacked:,} of other members" if self.unpacked else ""
            raise ContainerError(
                f"too large to unpack: its size is {size:,} bytes{others}, and the limit is "
                f"{MAX_UNPACKED_BYTES // MIB} MiB"
            )
        self.unpacked += size


def check_index_size(size: int) -> None:
    """Refuses a list of members that is too large to parse."""
    if size > MAX_INDEX_BYTES:
        limit = MAX_INDEX_BYTES // MIB
        raise ContainerError(f"its list of members is too large: the limit is {limit} MiB")
