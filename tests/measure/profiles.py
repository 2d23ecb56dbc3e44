"""Profiles written by hand."""

from ai_edge_litert.profiling_info_pb2 import BenchmarkProfilingData

ROWS = [("ABS", 0.25, "[a, b]:0"), ("NEG", 1.5, "[c]:1"), ("ABS", 0.004, "[d]:2")]
TIMES = [250, 1500, 4]


def times(device):
    return [op.us for op in device.ops]


def log(header, row, rows):
    def table(title, rows):
        return [f"===== {title} =====", header, *(row(*fields) for fields in rows), ""]

    lines = ["INFO: STARTING!", "Profiling Info for Benchmark Initialization:"]
    lines += table("Run Order", [("AllocateTensors", 9, "AllocateTensors/0")])
    lines += ["Operator-wise Profiling Info for Regular Benchmark Runs:"]
    lines += table("Run Order", rows) + table("Top by Computation Time", rows[::-1])
    return "\n".join([*lines, f"Number of nodes executed: {len(rows)}", ""])


def as_text(rows=ROWS):
    header = "\t [node type]\t[first]\t[avg ms]\t[%]\t[cdf%]\t[mem KB]\t[times called]\t[Name]"

    def row(kind, ms, name, calls=1):
        return f"\t  {kind}\t 7.000\t {ms}\t 1.000%\t 2.000%\t 0.000\t {calls}\t{name}"

    return log(header, row, rows)


def as_csv(rows=ROWS):
    def row(kind, ms, name, calls=1):
        return f"{kind}, 7, {ms}, 1e-05%, 2%, 0, {calls}, " + name.replace(",", "\t")

    return log("node type, first, avg_ms, %, cdf%, mem KB, times called, name", row, rows)


def as_proto(rows=ROWS):
    data = BenchmarkProfilingData()
    data.init_profile.subgraph_profiles.add().per_op_profiles.add(node_type="AllocateTensors")
    table = data.runtime_profile.subgraph_profiles.add(subgraph_index=0)
    for kind, ms, name in rows:
        stat = {"avg": int(ms * 1000), "sum": int(ms * 10_000), "count": 10}
        table.per_op_profiles.add(node_type=kind, name=name, inference_microseconds=stat)
    return data.SerializeToString()


def kernels(*tags, ms=1):
    """One partition's rows. A tag may come with its own time and its calls."""
    fields = [(tag, ms) if isinstance(tag, str) else tag for tag in tags]
    return [(tag, ms, f"Delegate/{tag}:{n}", *calls) for n, (tag, ms, *calls) in enumerate(fields)]
