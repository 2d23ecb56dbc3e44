"""What every layer needs: errors, wording, files, the clock and child processes."""

from typing import TYPE_CHECKING, Any, TypeAlias

from tac_opt.base.clock import Clock
from tac_opt.base.errors import InfeasibleError, InputError, TacOptError, TimeLimitError, suggest
from tac_opt.base.files import MIB, PathLike, check_outputs, read_bytes, reporting, write_bytes
from tac_opt.base.text import amount, first_few, plural, printable, shorten

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array: TypeAlias = NDArray[Any]
else:
    Array = Any  # `tac-opt --help` should not wait for numpy
