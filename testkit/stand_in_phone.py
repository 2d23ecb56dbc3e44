"""Shell scripts that stand for adb and for LiteRT's `benchmark_model`. No phone is involved.

Commands really pass through a shell, with a folder in the place of /data/local/tmp.
"""

import shlex
import sys
from pathlib import Path

# Those of the flags that benchmark_litert_model.h and benchmark_model.cc define.
_FLAGS = (
    "graph num_threads num_runs min_secs warmup_runs warmup_min_secs signature_to_run_for use_cpu "
    "use_gpu use_npu gpu-precision require_full_delegation dispatch_library_path "
    "compiler_plugin_library_path"
)
_ADB = r"""#!/bin/sh
here=$(dirname "$0")
[ "$1" = devices ] && { echo "List of devices attached"; cat "$here/phones"; echo; exit; }
grep -q "^$2	device" "$here/phones" || { echo "adb: device '$2' not found" >&2; exit 1; }
mapped() { printf '%s\n' "$1" | sed "s|/data/local/tmp|$here/home|g"; }
case $3 in
  push) cp "$4" "$(mapped "$5")" ;;
  pull) cp "$(mapped "$4")" "$5" ;;
  shell) sh -c "$(mapped "$4")" | sed 's/$/\r/' ;;
  *) exit 1 ;;
esac
"""
_BENCHMARK = r"""#!/bin/sh
here=$(dirname "$0")/..
us=$(cat "$here/cpu_us")
for flag in "$@"; do
  printf '%s\n' "$flag" >> "$here/flags"
  name=${flag%%=*}
  case " FLAGS " in *" ${name#--} "*) ;; *) echo "WARN: Unconsumed cmdline flags: $flag" ;; esac
  [ -f "$here/log$flag" ] && cat "$here/log$flag" >&2
  case $flag in
    --graph=*) graph=${flag#*=} ;;
    --use_gpu=true) gpu=1; us=$(cat "$here/gpu_us") ;;
  esac
done
echo "INFO: STARTING!"
[ -f "$graph" ] || { echo "ERROR: Benchmarking failed." >&2; exit 1; }
[ "$gpu" ] && [ "$us" = none ] && { echo "ERROR: [a.cc:1] Failed to compile model." >&2; exit 1; }
# The GPU dies on an op of this name, unless a mark keeps it away.
[ "$gpu" ] && grep -qa poison "$graph" && ! grep -qa mark/ "$graph" && kill -SEGV $$
echo "INFO: count=2 first=999 curr=5 min=5 max=999 avg=502 std=497 p5=5 median=999 p95=999"
echo
echo "INFO: count=3 first=$us curr=$us min=1 max=9 avg=1.5e+06 std=1 p5=1 median=$us p95=9"
""".replace("FLAGS", _FLAGS)


class StandInPhone:
    """`folder` goes on the PATH."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.home = folder, folder / "home"
        self.home.mkdir(parents=True)
        programs = {"adb": _ADB, "home/benchmark_model": _BENCHMARK, "getprop": "echo Stand-in"}
        for name, text in programs.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)
        self.connect(R5CX="device")
        self.takes(cpu=9000, gpu=2000)

    def install(self, program: str) -> None:
        """`run_model` or `tflite_benchmark_model`, which return outputs."""
        script = Path(__file__).with_name("stand_in_programs.py")
        command = shlex.join([sys.executable, "-P", str(script), program])
        (self.home / program).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (self.home / program).chmod(0o755)

    def connect(self, **states: str) -> None:
        (self.folder / "phones").write_text("".join(f"{k}\t{v}\n" for k, v in states.items()))

    def takes(self, **microseconds: object) -> None:
        for device, us in microseconds.items():
            (self.folder / f"{device}_us").write_text(str(us))

    def logs(self, flag: str, text: str) -> None:
        """What `benchmark_model` also prints whenever it is given the flag."""
        (self.folder / f"log{flag}").write_text(f"{text}\n")

    @property
    def flags(self) -> set[str]:
        """That `benchmark_model` was ever given."""
        return set((self.folder / "flags").read_text().splitlines())

    @property
    def files(self) -> list[str]:
        return sorted(path.name for path in self.home.iterdir())
