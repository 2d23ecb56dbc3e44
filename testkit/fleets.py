"""Random fleets, and their best file by writing every file there is.

Each is made by pinning the ops of one spelling of the graph. It shares nothing with the fleet's
search: a phone's time with a file is `predict` of that file, as it lies on disk.
"""

import math
from contextlib import suppress
from itertools import groupby, product

import tac_opt
from tac_opt.base import InfeasibleError
from tac_opt.graph.marks import CPU_CALL, SHIELD_NAME
from tac_opt.hardwares.profile import load_profile
from tac_opt.planner.prediction import predict
from tac_opt.tflite.reader import read_model
from testkit.graphs import Graph

KINDS = ("ADD", "MUL", "SUB", "SQUARED_DIFFERENCE", "TANH", "ABS")
SETTINGS = {"check": False, "gpu_precision": "float16"}
ASKS = ("NPU", "GPU", "NPU,GPU")


def random_steps(random, count):
    """Each is a kind and its operands, where 0 and 1 are the inputs. No op reads a tensor twice."""
    steps = []
    for made in range(2, 2 + count):
        kind = random.choice([*KINDS, "SQUARED_DIFFERENCE"])
        other = [random.randrange(made - 1)] * (kind not in ("TANH", "ABS"))
        steps.append((kind, [made - 1, *other]))
    return steps


def write_graph(folder, steps, spelled=()):
    """With the `spelled` steps as a SUB and a MUL. Returns its path, and each op's step."""
    graph, owners = Graph(), []
    values = [graph.input((1, 4, 4, 4)) for _ in range(2)]
    for number, (kind, operands) in enumerate(steps):
        inputs = [values[operand] for operand in operands]
        if number in spelled:
            kind, inputs = "MUL", [graph.op("SUB", *inputs)] * 2
        values.append(graph.op(kind, *inputs))
        owners += [number] * (len(graph.subgraph.ops) - len(owners))
    folder.mkdir(exist_ok=True)
    return graph.save(folder), owners


def random_phones(random, folder):
    """By profile, its weight. Phones are alike enough that some files are better for all, and
    unlike enough that they want different ones."""
    tops = {"CPU": 120, "GPU": 110, "NPU": 60}
    usual = {name: {kind: random.randint(5, top) for kind in KINDS} for name, top in tops.items()}
    for prices in usual.values():
        prices["SQUARED_DIFFERENCE"] = (prices["SUB"] + prices["MUL"]) * random.uniform(0.8, 1.8)
    weights = {}
    for number in range(random.randint(2, 4)):
        names = ["NPU", "GPU", "CPU"][random.random() < 0.5 :]
        prices = {
            n: {k: round(p * random.uniform(0.6, 1.5)) for k, p in usual[n].items()} for n in names
        }
        edges = {name: (random.randint(0, 30), random.randint(0, 8)) for name in names}
        lacking = random.sample(KINDS, random.randint(0, 2))
        path = write_profile(folder / f"phone{number}.toml", prices, edges, lacking)
        weights[str(path)] = random.randint(1, 5)
    return weights


def write_profile(path, prices, edges=None, lacking=()):
    """`prices` are by device and kind; `edges` by device, of a launch and a transfer. Other ops
    are free. The NPU lacks some kinds."""
    lines = []
    for name, by_kind in prices.items():
        rows = [f'{{ ops = ["{kind}"], fixed = {price} }}' for kind, price in by_kind.items()]
        lines += [f"[devices.{name}]", f"prices = [{', '.join(rows)}, {{ fixed = 0 }}]"]
        if name != "CPU":
            launch, transfer = edges[name] if edges else (1, 1)
            lines += [f"launch_cost = {launch}", f"transfer_fixed = {transfer}"]
            lines += ['rewrites = ["SquaredDifference"]']
        if name == "NPU":
            lines += [f"unsupported = {[*lacking, 'RANK']}", "rules = [{ max_rank = 4 }]"]
            lines += ["delegate_partitions = 100"]
        lines += ['rule_set = "gpu-accelerator"'] * (name == "GPU")
    path.write_text("\n".join(lines))
    return path


def every_file(folder, steps):
    """Each as a model, with the accelerators that its marks are for."""
    maker = write_profile(
        folder / "maker.toml", dict.fromkeys(["NPU", "GPU", "CPU"], dict.fromkeys(KINDS, 1))
    )
    squares = [n for n, (kind, _) in enumerate(steps) if kind == "SQUARED_DIFFERENCE"]
    for flags in product([False, True], repeat=len(squares)):
        spelled = [number for number, flag in zip(squares, flags, strict=True) if flag]
        source, owners = write_graph(folder / "spelled", steps, spelled)
        for homes in product(["CPU", "GPU", "NPU"], repeat=len(steps)):
            pins = [f"index:{op}={homes[step]}" for op, step in enumerate(owners)]
            file = folder / "each.tflite"
            with suppress(InfeasibleError):
                tac_opt.solve(
                    source, profile=maker, pins=pins, rewrites=False, deploy=file, **SETTINGS
                )
                yield (
                    read_model(file.rename(folder / f"{flags}{homes}.tflite")),
                    set(homes) - {"CPU"},
                )


def time_with(model, marked_for, profile):
    """The least over all that the phone may ask for."""
    names = load_profile(profile).devices
    has_calls = any(op.kind == CPU_CALL for _, op in model.all_ops())
    totals = []
    for asked in ("CPU", *ASKS):
        wanted = set(asked.split(",")) - {"CPU"}
        is_safe = wanted in (set(), marked_for) or (len(wanted) == 1 and not has_calls)
        if is_safe and wanted <= names.keys():
            totals.append(_total(predict(model, {"profile": profile, "devices": asked})))
    return min(totals)


def _total(prediction):
    """A plug-in launches each run of consecutive ops, and a shielded op takes twice as long."""
    instance, score, devices, wrong = prediction
    paid, total = instance.problem.op_costs.paid(score.sites), score.total - score.parts["launches"]
    for graph, ops in zip(instance.model.subgraphs, instance.flow.subgraphs, strict=True):
        total += paid[ops].sum() * (graph.name == SHIELD_NAME)
        runs = [instance.devices[device] for device, _ in groupby(devices[op] for op in ops)]
        total += sum(d.spec.launch_cost for d in runs if d.name == "NPU")
        total += sum(d.spec.launch_cost for d in set(runs) if d.name == "GPU")
    return math.inf if wrong else total


def least_mean(folder, steps, weights, bests):
    """Of the files that slow no phone. `weights` and `bests` are by profile."""
    source = read_model(write_graph(folder / "input", steps)[0])
    before = {profile: time_with(source, set(), profile) for profile in weights}
    least = math.inf
    for model, marked_for in every_file(folder, steps):
        times = {}
        for profile in weights:
            times[profile] = time_with(model, marked_for, profile)
            if times[profile] > before[profile] + 1e-6:
                break
        else:
            ratios = (w * max(times[p] / bests[p], 1) for p, w in weights.items())
            least = min(least, sum(ratios) / sum(weights.values()))
    return least, before
