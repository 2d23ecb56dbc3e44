"""The plan's sentences as HTML."""

import re
from collections.abc import Callable

from markupsafe import Markup

from tac_opt.base import printable
from tac_opt.schemas.plan import Plan

_CODE = re.compile(r"((?<![^ (])`[^`]+`(?!\w))")


def code_marker(plan: Plan) -> Callable[[str], Markup]:
    """A filter that sets what is in backticks as code, unless it is part of a name."""
    names = [plan.model, *(rule.label for rule in plan.rules)]
    names += [name for op in plan.ops for name in (op.name, op.kind)]
    for signature in plan.signatures:
        names += [signature.key, *(port.name for port in signature.inputs + signature.outputs)]
    literal = "\n".join(printable(name) for name in names if "`" in name)

    def with_code(sentence: str) -> Markup:
        return Markup().join(
            Markup("<code>{}</code>").format(part[1:-1]) if n % 2 and part not in literal else part
            for n, part in enumerate(_CODE.split(printable(sentence)))
        )

    return with_code
