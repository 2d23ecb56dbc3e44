"""An ONNX model of one EPContext node, which is how ONNX Runtime takes precompiled code."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from tac_opt.model import Tensor
from tac_opt.runtime.engines import RuntimeFailure

_DTYPES = "float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64"
ELEMENT_TYPES = {name: code for code, name in enumerate(_DTYPES.split(), 1)}
_DOMAIN = "com.microsoft"
_INT, _STRING = 2, 3  # the types of an attribute
# The fields of onnx.proto that are needed, by message: the number and the type of each.
_SCHEMA = {
    "Model": {"ir_version": (1, "int64"), "graph": (7, "Graph"), "opset_import": (8, "Opset*")},
    "Opset": {"domain": (1, "string"), "version": (2, "int64")},
    "Graph": {
        "node": (1, "Node*"),
        "name": (2, "string"),
        "input": (11, "Port*"),
        "output": (12, "Port*"),
    },
    "Node": {
        "input": (1, "string*"),
        "output": (2, "string*"),
        "name": (3, "string"),
        "op_type": (4, "string"),
        "attribute": (5, "Attribute*"),
        "domain": (7, "string"),
    },
    "Attribute": {
        "name": (1, "string"),
        "i": (3, "int64"),
        "s": (4, "bytes"),
        "type": (20, "int32"),
    },
    "Port": {"name": (1, "string"), "type": (2, "Type")},
    "Type": {"tensor_type": (1, "TensorType")},
    "TensorType": {"elem_type": (1, "int32"), "shape": (2, "Shape")},
    "Shape": {"dim": (1, "Size*")},
    "Size": {"dim_value": (1, "int64")},
}


def context_model(
    provider: str,
    graph: str,
    code: bytes,
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
) -> bytes:
    """`graph` and the ports have the names that they have in the `code`."""
    numbers = {"embed_mode": 1, "main_context": 1}
    texts = {
        "source": provider.encode(),
        "partition_name": graph.encode(),
        "ep_cache_context": code,
    }
    attributes: list[object] = [{"name": n, "type": _INT, "i": i} for n, i in numbers.items()]
    attributes += [{"name": name, "type": _STRING, "s": text} for name, text in texts.items()]
    # Where several partitions share their code, the node's name chooses among them.
    node = {"name": graph, "op_type": "EPContext", "domain": _DOMAIN, "attribute": attributes}
    body = {
        "name": graph,
        "node": [node | {"input": list(inputs), "output": list(outputs)}],
        "input": [_port(*item) for item in inputs.items()],
        "output": [_port(*item) for item in outputs.items()],
    }
    opsets = [{"domain": "", "version": 21}, {"domain": _DOMAIN, "version": 1}]
    return bytes(_model_class()(ir_version=10, opset_import=opsets, graph=body).SerializeToString())


def _port(name: str, tensor: Tensor) -> dict[str, object]:
    if tensor.dtype not in ELEMENT_TYPES:
        raise RuntimeFailure(f"no {tensor.dtype} tensor can enter or leave it")
    shape = {"dim": [{"dim_value": size} for size in tensor.shape]}
    kind = {"elem_type": ELEMENT_TYPES[tensor.dtype], "shape": shape}
    return {"name": name, "type": {"tensor_type": kind}}


@cache
def _model_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="onnx.proto")
    for message, fields in _SCHEMA.items():
        described = file.message_type.add(name=message)
        for name, (number, spelled) in fields.items():
            field, kind = described.field.add(name=name, number=number), spelled.removesuffix("*")
            field.label = field.LABEL_OPTIONAL if kind == spelled else field.LABEL_REPEATED
            if kind in _SCHEMA:
                field.type_name = kind
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
