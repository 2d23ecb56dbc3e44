"""What LiteRT's own planner allocates for a model's activations."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tac_opt.tflite.reader import read_model


def planned_bytes(path, optimized=False):
    """The span of the addresses that it gives them. The reference kernels, which are the default
    here, ask for little scratch space between them."""
    kinds = OpResolverType
    resolver = kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES if optimized else kinds.BUILTIN_REF
    interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    graph = read_model(path).subgraphs[0]
    results = (t for op in graph.ops if not op.is_weight_op for t in op.outputs)
    # The bindings copy a scalar, and what shapes alone determine is kept outside the arena.
    arrays = (interpreter.tensor(t.index)() for t in (*graph.inputs, *results) if t.nbytes > 256)
    spans = np.array([(own.ctypes.data, own.ctypes.data + own.nbytes) for own in arrays])
    return int(np.ptp(spans)) if len(spans) else 0
