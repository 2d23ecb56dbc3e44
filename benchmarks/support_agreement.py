"""Compares the built-in rules with LiteRT's GPU accelerator and with Vela, op by op.

Usage: python -m benchmarks.support_agreement [FOLDER OF MODELS]
Set TAC_OPT_VERDICTS to a folder to keep the real tools' answers between runs.
"""

import os
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.common import print_table, real_models
from testkit.real_tools import (
    ACCEPTED,
    Sample,
    ask_gpu,
    ask_vela,
    device_with,
    distinct_ops,
    real_verdicts,
    rules_verdict,
)


def _compare(rule_set: str, samples: list[Sample], real: list[str]) -> list[object]:
    """Prints the disagreements, and returns a row of the summary."""
    device = device_with(rule_set)
    disagreements: Counter[tuple[str, ...]] = Counter()
    wrong = []
    for sample, theirs in zip(samples, real, strict=True):
        ours = rules_verdict(device, sample.op)
        if (ours == ACCEPTED) != (theirs == ACCEPTED):
            wrong.append((sample.count, ours == ACCEPTED))
            operands = " ".join(tensor.describe() for tensor in sample.op.operands[:3])
            key = (sample.source, sample.op.kind, operands, ours, " ".join(theirs.split())[:120])
            disagreements[key] += sample.count
    print(f"Disagreements of {rule_set}:\n")
    header = ["Model", "Op", "Inputs", "Rules", "Real tool", "Ops"]
    print_table(header, [[*key, count] for key, count in disagreements.items()])
    total = sum(sample.count for sample in samples)
    return [
        rule_set,
        len(samples),
        real.count(ACCEPTED),
        f"{1 - len(wrong) / len(samples):.2%}",
        sum(accepted for _, accepted in wrong),
        sum(not accepted for _, accepted in wrong),
        total,
        f"{1 - sum(count for count, _ in wrong) / total:.2%}",
    ]


def main() -> None:
    samples = distinct_ops(real_models())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("TAC_OPT_VERDICTS", scratch))
        folder.mkdir(parents=True, exist_ok=True)
        rows = [
            _compare(rule_set, samples, real_verdicts(judge, samples, folder))
            for rule_set, judge in (("gpu-accelerator", ask_gpu), ("ethos-u55", ask_vela))
        ]
    header = ["Rule set", "Distinct ops", "Real tool takes", "Agreement", "Wrongly taken"]
    print_table([*header, "Wrongly refused", "All ops", "Agreement over all"], rows)


if __name__ == "__main__":
    main()
