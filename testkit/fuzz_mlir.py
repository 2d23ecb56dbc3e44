"""Seeded damage to MLIR text. Most of it keeps the syntax, to get past the parser."""

import re

from testkit.fuzzing import damage_bytes

NUMBERS = ["0", "0", "1", "1", "2", "3", "7", "-1", "65536", "2147483647", "4294967296", "9" * 30]
SIZES = ["0", "1", "3", "?", "?", "100000", "2147483647", "4294967296"]
TYPES = "f32 f16 bf16 f64 i1 i4 i8 ui8 i16 i32 i64 i128 index complex<f32> !tf_type.string".split()
STRINGS = [
    "",
    "main",
    "NONE",
    "RELU",
    "SAME",
    "a,b",
    ",",
    "\\00",
    "\\FF",
    "a\\0Aerror: b",
    "x" * 5000,
]
ATTRIBUTES = [
    "tac.device = 1",
    'tac.interface_name = "func_0"',
    "tf.entry_function = 1",
    'tf.entry_function = {inputs = "a,a", outputs = ""}',
    'tf_saved_model.exported_names = ["a", "a"]',
    'tfl.metadata = {a = 1, b = "c"}',
    "tfl.description = 1",
    'note = "\\FF"',
    "note = @main",
]
FUNCTIONS = [
    "func.func private @added(tensor<f32>) -> tensor<f32>",
    "func.func @added() { func.call @added() : () -> ()\n return }",
    "func.func @added() { func.call @bare() : () -> ()\n return }\nfunc.func private @bare()",
    "func.func @added(%a: i32) -> i32 { return %a : i32 }",
    "func.func @added(%a: tensor<*xf32>) -> tensor<*xf32> { return %a : tensor<*xf32> }",
    'func.func @"\\FF"() { return }',
    "func.func @added() { return\n ^more: return }",
    "module @added { func.func @main() { return } }",
]
MUTATORS = []


def mlir_mutant(content, random):
    """A module that differs from `content`, and the names of what was done to it."""
    if random.random() < 0.08:
        return damage_bytes(content, random), ["bytes"]
    text, changes, count = content.decode(), [], random.choice([1, 1, 1, 2, 3])
    while len(changes) < count:
        mutator = random.choice(MUTATORS)
        if (changed := mutator(text, random)) != text:
            text, changes = changed, [*changes, mutator.__name__]
    return text.encode(), changes


def _mutator(function):
    MUTATORS.append(function)
    return function


def _replace(pattern, text, random, choices=None, everywhere=False):
    """One match, or all that read the same, becomes one of the choices or another match."""
    if not (matches := list(re.finditer(pattern, text))):
        return text
    old, new = random.choice(matches), random.choice(choices or [found[0] for found in matches])
    if everywhere:
        return re.sub(pattern, lambda found: new if found[0] == old[0] else found[0], text)
    return text[: old.start()] + new + text[old.end() :]


@_mutator
def number(text, random):
    return _replace(
        r"(?:(?<== )|(?<=dense<)|(?<=\[)|(?<=\d:))-?\d[\d.eE+-]*", text, random, NUMBERS
    )


@_mutator
def size(text, random):
    return _replace(r"(?<=[<x])\d+(?=x)", text, random, SIZES, everywhere=True)


@_mutator
def rank(text, random):
    shapes = ["", "*x", "1x" * 40, "0x", "?x?x", "100000x100000x"]
    return _replace(r"(?<=tensor<)(?:[\d?]+x)+", text, random, shapes, everywhere=True)


@_mutator
def element_type(text, random):
    return _replace(r"(?<=[<x])(?:f32|i32|i64|i1)(?=>)", text, random, TYPES, everywhere=True)


@_mutator
def constant(text, random):
    """A lone value fills a tensor of any size, so the sizes then change too."""
    text = re.sub(
        r"dense<[^>]*>", lambda _: random.choice(['dense<"0x00000000">'] * 30 + ["dense<>"]), text
    )
    return random.choice([size, rank])(text, random)


@_mutator
def op_name(text, random):
    return _replace(r'(?<=")tfl\.\w+(?=")', text, random)


@_mutator
def operand(text, random):
    return _replace(r"%\w+(?=[,)])", text, random)


@_mutator
def symbol(text, random):
    return _replace(r"@\w+", text, random, random.choice([None, ["@other"]]), random.random() < 0.5)


@_mutator
def string(text, random):
    return _replace(r'(?:(?<== ")|(?<=loc\(")|(?<=\["))[^"]*', text, random, STRINGS)


@_mutator
def attribute(text, random):
    if random.random() < 0.4:
        return _replace(r'(?<=[ {])[\w.]+ = (?:"[^"]*"|[\w.]+(?: : \w+)?), ', text, random, [""])
    return _replace(r"(?<= \{)(?=t[af])", text, random, [f"{own}, " for own in ATTRIBUTES])


@_mutator
def function(text, random):
    return _replace(r"(?m)^(?=  func\.func )", text, random, [f"{own}\n" for own in FUNCTIONS])


@_mutator
def line(text, random):
    lines = text.split("\n")
    moved = lines.pop(random.randrange(len(lines)))
    for _ in range(random.randrange(3)):
        lines.insert(random.randrange(len(lines) + 1), moved)
    return "\n".join(lines)
