"""Models with state, and the stock interpreter's results for them."""

from random import Random

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

from tac_opt.model import Model, Op, Signature, Tensor
from testkit.graphs import Graph, save

SHAPE = (4,)


def floats(*values):
    return Tensor.constant("floats", np.float32(values))


class Body(Graph):
    """A subgraph of a `Program`."""

    def __init__(self, number):
        super().__init__(f"graph{number}")
        self.number = number

    def add(self, kind, inputs, results=(), **options):
        """`results` are (dtype, shape) pairs."""
        name = f"{self.subgraph.name}/{kind.lower()}{len(self.subgraph.ops)}"
        outputs = tuple(Tensor(f"{name}_{n}", *result) for n, result in enumerate(results))
        table = "RandomOptions" if "seed" in options else ""
        self.subgraph.ops.append(Op(kind, tuple(inputs), outputs, options, options_table=table))
        return outputs

    def handle(self, name):
        return self.add("VAR_HANDLE", [], [("resource", ())], shared_name=name.encode())[0]

    def read(self, handle, shape=SHAPE):
        return self.add("READ_VARIABLE", [handle], [("float32", shape)])[0]

    def assign(self, handle, value):
        self.add("ASSIGN_VARIABLE", [handle, value])

    def away(self, x):
        """An op that the tests pin to the GPU."""
        return self.op("TANH", x, name=f"gpu{self.number}_{len(self.subgraph.ops)}")

    def once(self, body):
        self.add("CALL_ONCE", [], init_subgraph_index=body.number)

    def composite(self, body, *arguments):
        options = {"name": b"test.call", "decomposition_subgraph_index": body.number}
        options["composite_attributes"] = tuple(flexbuffers.Dumps({}))
        return self.add("STABLEHLO_COMPOSITE", arguments, body.results, **options)

    def branch(self, condition, then, otherwise, *arguments):
        options = {"then_subgraph_index": then.number, "else_subgraph_index": otherwise.number}
        return self.add("IF", [condition, *arguments], then.results, **options)

    def is_positive(self, x):
        total = self.op("SUM", x, self.ints(0), shape=[1], keep_dims=True) if x.shape else x
        return self.op("GREATER", total, floats(0), dtype="bool")

    def table(self):
        options = {"table_id": 7, "key_dtype": 4, "value_dtype": 5}  # from int64 to string
        return self.add("HASHTABLE", [], [("resource", (1,))], **options)[0]

    def draw(self, kind="RANDOM_UNIFORM", seed=0):
        return self.add(kind, [self.ints(*SHAPE)], [("float32", SHAPE)], seed=seed)[0]

    def returns(self, *outputs):
        self.subgraph.outputs = list(outputs)
        return self

    @property
    def results(self):
        return [(tensor.dtype, tensor.shape) for tensor in self.subgraph.outputs]


class Program:
    def __init__(self):
        self.bodies, self.keys = [], {}

    def body(self, key=None):
        """With a key, it is a signature."""
        self.bodies.append(Body(len(self.bodies)))
        if key is not None:
            self.keys[key] = self.bodies[-1].subgraph
        return self.bodies[-1]

    def initializer(self, **values):
        body = self.body()
        for name, value in values.items():
            body.assign(body.handle(name), floats(*value))
        return body

    def loop(self, caller, step, *arguments):
        """Two turns of `step(body, *arguments)`, which returns the next arguments."""
        test, body = self.body(), self.body()
        start = [caller.ints(0), *arguments]
        turn, *_ = (test.input(t.shape, t.dtype) for t in start)
        test.returns(test.op("LESS", turn, test.ints(2), dtype="bool"))
        turn, *own = (body.input(t.shape, t.dtype) for t in start)
        body.returns(body.op("ADD", turn, body.ints(1)), *step(body, *own))
        options = {"cond_subgraph_index": test.number, "body_subgraph_index": body.number}
        return caller.add("WHILE", start, body.results, **options)[1:]

    def save(self, folder):
        graphs = [body.subgraph for body in self.bodies]
        signatures = [
            Signature(
                key,
                graphs.index(graph),
                {"x": graph.inputs[0]},
                {f"y{n}": tensor for n, tensor in enumerate(graph.outputs)},
            )
            for key, graph in self.keys.items()
        ]
        return save(Model(graphs, signatures), folder)


def stock(path, xnnpack=True):
    """A function from a signature's key and its input to its outputs."""
    kind = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(path), experimental_op_resolver_type=kind)
    return lambda key, x: interpreter.get_signature_runner(key)(x=x)


def random_program(seed):
    """Up to three signatures on two variables, through nested calls of every kind."""
    random, program = Random(seed), Program()
    entries = [program.body(key) for key in "abc"[: random.randint(1, 3)]]
    first = program.initializer(u=(1, 2, 3, 4), v=(-4, 3, -2, 1))
    second = program.initializer(v=(5, 6, 7, 8))
    functions = []  # from a value and a handle to a value
    closures = []  # from a value to a value
    pairs = []  # LiteRT corrupts its memory if a branch is also used with another partner

    def fill(body, x, handles, steps, depth):
        values = [x]
        for _ in range(steps):
            x = random.choice(values[-2:])
            handle = random.choice([*handles, None]) or body.handle(random.choice("uv"))
            kinds = ["read", "assign", "add", "away", "away", "once"]
            kind = random.choice(kinds + ["composite", "closure", "if", "while"] * (depth > 0))
            if kind == "read":
                values.append(body.op("SUB", body.read(handle), x))
            elif kind == "assign":
                body.assign(handle, x)
            elif kind == "add":
                body.assign(handle, body.op("ADD", body.read(handle), x))
            elif kind == "away":
                values.append(body.away(x))
            elif kind == "once" and random.random() < 0.4:
                body.once(second)
            elif kind == "composite":
                values += body.composite(callee(functions, depth - 1), x, handle)
            elif kind == "closure":
                values += body.composite(callee(closures, depth - 1), x)
            elif kind == "if":
                if not pairs or random.random() < 0.5:
                    pairs.append([callee([], depth - 1) for _ in range(2)])
                values += body.branch(body.is_positive(x), *pairs[-1], x, handle)
            elif kind == "while":

                def step(inner, x, handle):
                    return fill(inner, x, [handle], 2, depth - 1), handle

                x, handle = program.loop(body, step, x, handle)
                values.append(x)
                handles.append(handle)
        total = body.op("NEG", values[0])
        for value in values[1:]:
            total = body.op("ADD", total, value)
        return total

    def callee(known, depth):
        if known and random.random() < 0.5:
            return random.choice(known)
        body = program.body()
        x = body.input(SHAPE)
        handles = [] if known is closures else [body.input((), "resource")]
        known.append(body.returns(fill(body, x, handles, 3, depth)))
        return body

    for entry in entries:
        if entry is entries[0] or random.random() < 0.6:
            entry.once(first)
        else:
            # Nothing may read a variable that was never assigned.
            for name in "uv":
                entry.assign(entry.handle(name), floats(*random.sample(range(9), 4)))
        entry.returns(fill(entry, entry.input(SHAPE), [], random.randint(4, 9), 2))
    return program
