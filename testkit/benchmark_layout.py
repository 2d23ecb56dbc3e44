"""Prints profiler events as `benchmark_model --enable_op_profiling` does."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

from ai_edge_litert.profiling_info_pb2 import BenchmarkProfilingData

from tac_opt.tflite.reader import read_model
from testkit.profiler_events import DELEGATE_KERNEL, OPERATOR, STEP, Event


@dataclass
class Line:
    """All the calls that print the same name."""

    type: str
    name: str
    times: list[int] = field(default_factory=list)


def tables(model: Path, runs: list[list[Event]]) -> dict[int, list[Line]]:
    """Each subgraph's lines, in the order in which they first ran."""
    graphs = read_model(model).subgraphs
    names = [tensor.name for tensor in graphs[0].tensors]
    found: dict[int, dict[str, Line]] = {0: {}}
    for event in (event for run in runs for event in run):
        if event.kind == OPERATOR:
            # Whatever the subgraph, the profiler looks the outputs' indices up in the first.
            ops = graphs[event.subgraph].ops[event.number : event.number + 1]
            indices = [t.index for t in ops[0].outputs] if ops else [len(names)]
            outputs = ", ".join(names[i] if i < len(names) else "Unknown" for i in indices)
            name = f"[{outputs}]:{event.number}"
        elif event.kind == DELEGATE_KERNEL:
            name = f"Delegate/{event.tag}:{event.number}"
        elif event.kind == STEP and event.tag == "AllocateTensors":
            name = f"{event.tag}/{event.subgraph}"
        else:
            continue
        lines = found.setdefault(event.subgraph, {})
        lines.setdefault(name, Line(event.tag, name)).times.append(event.us)
    return {subgraph: list(found[subgraph].values()) for subgraph in sorted(found)}


def as_text(model: Path, runs: list[list[Event]], csv: bool = False) -> str:
    text = ["INFO: Operator-wise Profiling Info for Regular Benchmark Runs:"]
    found = tables(model, runs)
    for subgraph, lines in found.items():
        heading = (
            f"Subgraph (index: {subgraph}, name: g)" if subgraph else "Primary graph (name: g)"
        )
        text += [f"{heading} profile:"] * (len(found) > 1)
        dearest = sorted(lines, key=lambda line: -mean(line.times))[:10]
        total = sum(sum(line.times) for line in lines)
        for title, shown in [("Run Order", lines), ("Top by Computation Time", dearest)]:
            text += [f"{'=' * 30} {title} {'=' * 30}", *_table(shown, total, len(runs), csv), ""]
        text += [f"Number of nodes executed: {len(lines)}", ""]
        text += [f"{heading} " * bool(subgraph) + f"Timings (microseconds): count={len(runs)}"]
        text += ["Memory (bytes): count=0", f"{len(lines)} nodes observed", ""]
    return "\n".join(text)


def _table(lines: list[Line], total: int, runs: int, csv: bool) -> list[str]:
    columns = ["node type", "first", "avg ms", "%", "cdf%", "mem KB", "times called", "Name"]
    if csv:
        text = [", ".join(columns).replace("avg ms", "avg_ms").replace("Name", "name")]
    else:
        text = ["".join(f"\t{f'[{column}]':>9}" for column in columns)]
    so_far = 0
    for line in lines:
        so_far += sum(line.times)
        ms = [line.times[0] / 1000, mean(line.times) / 1000]
        percents = [100 * us / max(total, 1) for us in (sum(line.times), so_far)]
        style = "g" if csv else "9.3f"
        figures = [*(f"{n:{style}}" for n in ms), *(f"{n:{style}}%" for n in percents)]
        figures += [f"{0:{style}}", str(len(line.times) // runs)]
        if csv:
            text.append(", ".join([line.type, *figures, line.name.replace(",", "\t")]))
        else:
            text.append("\t".join(["", f"{line.type:>40}", *figures, line.name]))
    return text


def as_proto(model: Path, runs: list[list[Event]]) -> bytes:
    data = BenchmarkProfilingData()
    for subgraph, lines in tables(model, runs).items():
        table = data.runtime_profile.subgraph_profiles.add(subgraph_index=subgraph)
        for line in lines:
            count, total = len(line.times), sum(line.times)
            table.per_op_profiles.add(
                node_type=line.type,
                name=line.name,
                times_called=count // len(runs),
                inference_microseconds={"count": count, "sum": total, "avg": total // count},
            )
    return data.SerializeToString()
