"""Seeded damage to models: to their bytes, and to their structure through LiteRT's object API."""

import contextlib
import io
import struct
import zipfile

import flatbuffers
import numpy as np

from tac_opt.base import InputError
from tac_opt.tflite import schema
from tac_opt.tflite.reader import parse_model
from tac_opt.tflite.schema import generated
from tac_opt.tflite.tables import Tables

INTEGERS = (0, 0, 1, 1, 2, 3, 4, 5, 7, 64, 127, -1, -1, -2, 2**15, 2**24, 2**31 - 1, -(2**31))
FLOATS = (0.0, -0.0, -1.0, 1e-45, 3e38, float("nan"), float("inf"), float("-inf"))
NAMES = (None, b"", b"main", b"\xff\xfe", b"a;b", b"\x1b[2J\n", b"</script>", b"../x", b"x" * 5000)
OPTION_TABLES = [(n, t) for n, own in enumerate(schema.OPTION_CODES) for t in own if t != "NONE"]
MUTATORS = []
_INAPPLICABLE = (IndexError, TypeError, ValueError, AttributeError, OverflowError, struct.error)


def unpack(content):
    return generated.ModelT.InitFromPackedBuf(content, 0)


def pack(model):
    builder = flatbuffers.Builder(1 << 16)
    builder.Finish(model.Pack(builder), schema.FILE_IDENTIFIER)
    return bytes(builder.Output())


def mutant(content, random):
    """A model that differs from `content`, and the names of what was done to it."""
    (damage,) = random.choices([_tables, _archive, _structure, None], [30, 3, 42, 25])
    return _apply(damage, content, random) if damage else _survivor(content, random)


def _survivor(content, random):
    """Piles up changes that the reader accepts, so that they reach the code behind it."""
    names = []
    for _ in range(5 if len(content) < 30_000 else 1):
        changed, more = _apply(_structure, content, random)
        with contextlib.suppress(InputError):
            parse_model(memoryview(changed), "mutant")
            content, names = changed, names + more
    return (content, names) if names else (changed, more)


def _apply(damage, content, random):
    for _ in range(50):
        # A mutator may find nothing to change, or make a value too wide for its field.
        with contextlib.suppress(*_INAPPLICABLE):
            changed, names = damage(content, random)
            if changed != content:
                return changed, names
    return content + b"junk", ["suffix"]


def damage_bytes(content, random, places=None):
    data = bytearray(content)
    if random.random() < 0.08:
        return content[: random.randrange(len(data))]
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        at = random.randrange(len(data)) if places is None else int(random.choice(places))
        word = random.choice([*INTEGERS, len(data), len(data) - at]).to_bytes(
            4, "little", signed=True
        )
        patch = random.choice(
            [word, word[:2], word[:1], bytes([data[at] ^ 1 << random.randrange(8)])]
        )
        at -= at % len(patch)
        data[at : at + len(patch)] = patch
    return bytes(data)


def _tables(content, random):
    """Spares large buffers, in which any bytes are as good as any others."""
    buffers, _ = Tables.root(memoryview(content), "model").table_vectors(4, "buffer", 1 << 20)
    structural = np.ones(len(content), bool)
    for start, size in zip(*buffers.spans(0, 1), strict=True):
        structural[start + 32 : start + size] = False
    return damage_bytes(content, random, np.flatnonzero(structural)), ["bytes"]


def zipped(content, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO(content)
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr(zipfile.ZipInfo("labels.txt"), "cat\ndog\n" * 9, compression)
    return stream.getvalue()


def _archive(content, random):
    whole = zipped(content, random.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    return damage_bytes(whole, random, range(len(content), len(whole))), ["archive"]


def _structure(content, random):
    model = unpack(content)
    chosen = random.choices(MUTATORS, k=random.choice([1, 1, 2, 3]))
    graph = random.choice(model.subgraphs)
    op = random.choice(graph.operators or [generated.OperatorT()])
    # Faults that meet in one op find more than scattered ones.
    own = [index for index in [*_listed(op.inputs), *_listed(op.outputs)] if index >= 0]
    for mutator in chosen:
        tensor = graph.tensors[random.choice(own)] if own else random.choice(graph.tensors)
        mutator(random, model, graph, op, tensor)
    return pack(model), [mutator.__name__ for mutator in chosen]


def _listed(values):
    return [] if values is None else [int(value) for value in values]


def _edited(random, values, new):
    """The list with an entry replaced, added or dropped, or with none left."""
    values = _listed(values)
    at = random.randrange(len(values) + 1)
    before, after = values[:at], values[at + 1 :]
    replaced = [*before, new, *after]
    return random.choice([replaced, replaced, [*values, new], before + after, before, None])


def _index(random, items):
    inside = random.random() < 0.7
    return random.randrange(len(items)) if inside else random.choice([-1, -1, -2, len(items)])


def _mutator(function):
    MUTATORS.append(function)
    return function


@_mutator
def inputs(random, model, graph, op, tensor):
    op.inputs = _edited(random, op.inputs, _index(random, graph.tensors))


@_mutator
def outputs(random, model, graph, op, tensor):
    graph.tensors.append(generated.TensorT(shape=tensor.shape, type=tensor.type))
    new = random.choice([len(graph.tensors) - 1, _index(random, graph.tensors)])
    side = random.choice(["outputs", "outputs", "intermediates"])
    setattr(op, side, _edited(random, getattr(op, side), new))


@_mutator
def graph_ports(random, model, graph, op, tensor):
    side = random.choice(["inputs", "outputs"])
    setattr(graph, side, _edited(random, getattr(graph, side), _index(random, graph.tensors)))


@_mutator
def op_order(random, model, graph, op, tensor):
    if random.random() < 0.7:
        graph.operators.remove(op)
    if random.random() < 0.5:
        graph.operators.insert(random.randrange(len(graph.operators) + 1), op)


@_mutator
def shape(random, model, graph, op, tensor):
    tensor.shape = _edited(random, tensor.shape, random.choice(INTEGERS))


@_mutator
def shape_signature(random, model, graph, op, tensor):
    tensor.shapeSignature = _edited(random, tensor.shape, random.choice([-1] * 9 + [*INTEGERS]))


@_mutator
def dtype(random, model, graph, op, tensor):
    tensor.type = random.choice([*schema.DTYPES, 0, 2, 3, 7, 9, 99])


@_mutator
def opcode(random, model, graph, op, tensor):
    familiar = [code.builtinCode for code in model.operatorCodes]
    code = random.choice(random.choice([familiar, [*schema.OP_TYPES, 999, -5], range(100)]))
    custom = random.choice([None, None, b"FlexAdd", b"DISPATCH_OP", b"CONV_2D", b"MEAN", *NAMES])
    op.opcodeIndex = len(model.operatorCodes) + (random.random() < 0.03)
    version = random.choice([1, 1, *INTEGERS])
    model.operatorCodes.append(generated.OperatorCodeT(min(code, 127), custom, version, code))


@_mutator
def option_table(random, model, graph, op, tensor):
    union, table = random.choice(OPTION_TABLES)
    op.builtinOptionsType, op.builtinOptions = 0, None
    if random.random() < 0.6:
        field = "builtinOptions" + "2" * union
        setattr(op, f"{field}Type", schema.OPTION_CODES[union][table])
        setattr(op, field, getattr(generated, f"{table}T")())


@_mutator
def option_value(random, model, graph, op, tensor):
    options = op.builtinOptions or op.builtinOptions2
    name, old = random.choice(list(vars(options).items()))
    new = random.choice(
        FLOATS if isinstance(old, float) else NAMES if isinstance(old, bytes) else INTEGERS
    )
    setattr(options, name, _edited(random, old, new) if isinstance(old, np.ndarray) else new)


@_mutator
def custom_options(random, model, graph, op, tensor):
    if op.customOptions is not None:
        op.customOptions = np.frombuffer(damage_bytes(bytes(op.customOptions), random), np.uint8)
    else:
        op.largeCustomOptionsOffset, op.largeCustomOptionsSize = random.choices([8, 64, 2**63], k=2)


@_mutator
def scales(random, model, graph, op, tensor):
    stored = tensor.quantization = tensor.quantization or generated.QuantizationParametersT()
    count = random.choice([0, 1, 1, 1, 2, 3, *(min(size, 512) for size in _listed(tensor.shape))])
    stored.scale = [random.choice([*FLOATS, 0.5, 0.5, 0.5, 0.5, 0.5])] * count


@_mutator
def zero_points(random, model, graph, op, tensor):
    stored = tensor.quantization = tensor.quantization or generated.QuantizationParametersT()
    if random.random() < 0.3:
        stored.quantizedDimension = random.choice(INTEGERS)
    else:
        stored.zeroPoint = _edited(random, stored.zeroPoint, random.choice([*INTEGERS, -(2**63)]))


@_mutator
def blockwise(random, model, graph, op, tensor):
    stored = tensor.quantization = tensor.quantization or generated.QuantizationParametersT()
    stored.detailsType = generated.QuantizationDetails.BlockwiseQuantization
    companions = (_index(random, graph.tensors) for _ in range(2))
    stored.details = generated.BlockwiseQuantizationT(*companions, random.choice(INTEGERS))


@_mutator
def sparsity(random, model, graph, op, tensor):
    order = _edited(random, range(len(_listed(tensor.shape))), random.choice(INTEGERS))
    axis = generated.DimensionMetadataT(random.randrange(3), random.choice(INTEGERS))
    axis.arraySegmentsType = random.randrange(5)
    tensor.sparsity = generated.SparsityParametersT(order, None, [axis] * random.randrange(4))


@_mutator
def tensor_role(random, model, graph, op, tensor):
    field = random.choice(["buffer", "buffer", "isVariable", "externalBuffer"])
    setattr(tensor, field, random.choice([0, 1, _index(random, model.buffers)]))


@_mutator
def buffer_size(random, model, graph, op, tensor):
    buffer = model.buffers[tensor.buffer]
    if buffer.data is not None and random.random() < 0.7:
        buffer.data = buffer.data[: random.randrange(len(buffer.data))]
    else:
        buffer.data = None
        buffer.offset, buffer.size = random.choices([0, 1, 8, 64, 2**40, 2**64 - 1], k=2)


@_mutator
def constant(random, model, graph, op, tensor):
    """Aimed at axes, paddings and strides, whose values the tool reads."""
    words = [i for i in _listed(op.inputs) if graph.tensors[i].type == generated.TensorType.INT32]
    buffer = model.buffers[graph.tensors[random.choice(words)].buffer]
    values = np.frombuffer(bytearray(buffer.data), np.int32)
    values[random.randrange(len(values))] = random.choice(INTEGERS)
    buffer.data = values.view(np.uint8)


@_mutator
def names(random, model, graph, op, tensor):
    model.metadata = [generated.MetadataT(b"OfflineMemoryAllocation", 0)]
    random.choice([tensor, graph, *model.metadata]).name = random.choice(NAMES)


@_mutator
def signature(random, model, graph, op, tensor):
    def side():
        ports = [(random.choice(NAMES), _index(random, graph.tensors)) for _ in range(2)]
        return [generated.TensorMapT(*port) for port in ports[: random.randrange(3)]]

    model.signatureDefs = model.signatureDefs or []
    if not model.signatureDefs or random.random() < 0.4:
        model.signatureDefs.append(generated.SignatureDefT())
    field, value = random.choice(
        [
            ("inputs", side()),
            ("outputs", side()),
            ("signatureKey", random.choice(NAMES)),
            ("subgraphIndex", _index(random, model.subgraphs)),
        ]
    )
    setattr(random.choice(model.signatureDefs), field, value)


@_mutator
def call(random, model, graph, op, tensor):
    if random.random() < 0.6:
        model.subgraphs.append(generated.SubGraphT())
    table = random.choice(["WhileOptions", "IfOptions", "CallOnceOptions", "CallOptions"])
    op.builtinOptionsType = schema.OPTION_CODES[0][table]
    op.builtinOptions = getattr(generated, f"{table}T")()
    for name in vars(op.builtinOptions):
        setattr(
            op.builtinOptions,
            name,
            random.choice([len(model.subgraphs) - 1, _index(random, model.subgraphs)]),
        )
