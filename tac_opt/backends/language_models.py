"""What LiteRT-LM needs of a graph: its composites, and the sizes that it changes on loading."""

import math

from tac_opt.graph.dataflow import Dataflow
from tac_opt.model import COMPOSITE, Model, Op

KEPT = "kept"  # an annotation: no rewrite may touch their ops
_DECOMPOSED = "decomposed"  # a tensor of a composite's body, which the GPU never looks at
_LEAST_MAGIC_NUMBER = 11


def is_native(op: Op) -> bool:
    """Whether it is a composite for which LiteRT-LM has kernels of its own."""
    return op.type == COMPOSITE and op.kind.startswith("odml.")


def magic_numbers(model: Model) -> set[int]:
    """LiteRT-LM puts the app's lengths of cache and prefill, and its batch, in their place."""
    sizes: set[int] = set()
    for entry in (s for s in model.signatures if s.key.startswith(("prefill", "decode"))):
        lengths = (t.shape[-1:] for n, t in entry.inputs.items() if "mask" in n or "pos" in n)
        batches = (t.shape[:1] for name, t in entry.outputs.items() if "logits" in name)
        sizes.update(*lengths, *batches)
    return {
        size
        for size in sizes
        if size >= _LEAST_MAGIC_NUMBER and all(size % n for n in range(2, math.isqrt(size) + 1))
    }


def keep_ops(flow: Dataflow) -> frozenset[int]:
    """The ops that must stay as they are. Annotates their tensors, for rewrites and the GPU to see.

    LiteRT-LM changes each multiple of a magic number in a shape, but only in a few kinds of
    operand. So another form of such an op would keep a size that no longer holds.
    """
    model, numbers = flow.model, magic_numbers(flow.model)
    for index in model.called_by(filter(is_native, flow.ops)):
        for tensor in (tensor for op in model.subgraphs[index].ops for tensor in op.tensors):
            tensor.annotations |= {KEPT, _DECOMPOSED}
    for tensor in (tensor for op in flow.ops for tensor in op.tensors) if numbers else ():
        if any(size % number == 0 for size in tensor.shape for number in numbers):
            tensor.annotations |= {KEPT}
    return frozenset(n for n, op in enumerate(flow.ops) if is_native(op) or is_kept(op))


def is_kept(op: Op) -> bool:
    return any(KEPT in tensor.annotations for tensor in op.tensors)


def is_decomposed(op: Op) -> bool:
    """Whether it is in the body of a composite that `is_native`."""
    return any(_DECOMPOSED in tensor.annotations for tensor in op.tensors)
