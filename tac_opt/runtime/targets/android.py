"""An Android phone over adb, on which LiteRT's own programs time files and return their outputs.

The flags and the log of `benchmark_model` follow litert/tools/benchmark_litert_model.h and
tflite/tools/benchmark/benchmark_model.cc. Both builds only warn of a flag that they do not know.
Every program falls back to the CPU and still succeeds, which only its log tells.
"""

import math
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count

import numpy as np

from tac_opt.base import Array
from tac_opt.base.errors import TargetError
from tac_opt.base.isolation import NativeError
from tac_opt.base.processes import Exit
from tac_opt.model import Op, Quantization, Tensor
from tac_opt.runtime.engines import DeviceUnavailable, RuntimeFailure
from tac_opt.runtime.targets import android_outputs as outputs
from tac_opt.runtime.targets.adb import ADB_SECONDS, HOME, Phone, last_words
from tac_opt.runtime.targets.android_tools import BENCHMARK, CLASSIC_BENCHMARK, RUN_MODEL
from tac_opt.runtime.targets.job import Call, Job, Outputs, one_op_job
from tac_opt.runtime.targets.target import JOB_FAILURES, Pace, Patience, Target

_CLASSIC_RUNTIMES = ("interpreter", "mediapipe")
_NPU_LIBRARIES = ("libLiteRtDispatch_", "libLiteRtCompilerPlugin_")
_TIMED_OUT = 124
_CLEAN_UP_SECONDS = 10
_KEPT_FILES = 2
_FIGURES = ("median", "avg", "curr")
# A phone needs longer than a batch to raise its clocks, and each batch is a new process.
_WARM_UP_BATCHES, _TIMED_BATCHES = 10, 5
_NUMBER = r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)"
# By accelerator: lines that say it is not used, and the names of its delegates.
_FALLBACKS = {
    "NPU": r"Failed to (?:load|apply) compiler plugins.*|Plugin errs: .*|"
    r"\b0 compiler plugins were applied.*|Unconsumed cmdline flags:.*--use_npu\S*",
    "GPU": r"GPU accelerator could not be loaded.*|GPU acceleration is unsupported.*|"
    r"Though GPU delegate is explicitly applied.*",
}
_DELEGATES = {"NPU": "DispatchDelegate", "GPU": "LITERT_|TfLiteGpuDelegate"}


class AndroidTarget(Target):
    """A phone, which gets each file in a folder that is removed afterwards. One runtime times
    files and returns their outputs, since the other may divide them otherwise."""

    keeps_state = False

    def __init__(
        self, patience: Patience, serial: str | None = None, runtimes: Sequence[str] = ()
    ) -> None:
        """With no `runtimes`, it takes one that returns outputs, unless that would lose an NPU."""
        self._phone = phone = Phone(serial)
        super().__init__(phone.name, patience)
        self._folder, self._has_folder = f"{HOME}/tac-opt-{secrets.token_hex(6)}", False
        self._files: dict[Job, str] = {}
        self._numbers = count()
        files, has_runner = phone.files(), phone.has(RUN_MODEL)
        self._has_npu = all(any(f.startswith(start) for f in files) for start in _NPU_LIBRARIES)
        is_classic = {*runtimes} <= {*_CLASSIC_RUNTIMES}
        if not runtimes:
            is_classic = phone.has(CLASSIC_BENCHMARK) and not (has_runner or self._has_npu)
        self.runtime = "interpreter" if is_classic else "compiled-model"
        self._timer = CLASSIC_BENCHMARK if is_classic else BENCHMARK
        self.returns_outputs, self.times_copies = is_classic or has_runner, is_classic
        self.lost_dtypes = frozenset() if is_classic else outputs.UNPRINTED
        self.flags = ["--target", f"adb:{phone.serial}", *["--runtime", self.runtime] * is_classic]
        if not phone.has(self._timer):
            raise TargetError(
                f"{self.name} has no {HOME}/{self._timer} that may be run; "
                f"`tac-opt setup-phone --target adb:{phone.serial}` fetches what it lacks"
            )

    def close(self) -> None:
        if self._has_folder:
            with suppress(TargetError):
                self._phone.shell(["rm", "-rf", self._folder], _CLEAN_UP_SECONDS)
        self._has_folder, self._files = False, {}

    @cached_property
    def system(self) -> str:
        return f"{self._phone.getprop('ro.product.model') or 'Android'} with {self._timer}"

    def lacks(self, accelerator: str) -> str | None:
        if accelerator != "NPU":
            return super().lacks(accelerator)
        if not self._has_npu:
            return (
                f"{self.name} has no NPU libraries in {HOME}: LiteRT's libLiteRtDispatch and "
                "libLiteRtCompilerPlugin for its chip, and the vendor's own"
            )
        if self._timer == CLASSIC_BENCHMARK:
            return "the Interpreter has no NPU"
        self._try_the_npu()
        return None

    def _try_the_npu(self) -> None:
        """Libraries that are there and do not work are the user's to mend or remove."""
        x, y = (Tensor(name, "int8", (1, 8, 8, 8), Quantization.of(0.1)) for name in "xy")
        relu, zeros = Op("RELU", (x,), (y,), version=2), np.zeros(x.shape, np.int8)
        try:
            self.run(one_op_job(relu, zeros, ("NPU", "CPU")))
        except JOB_FAILURES as error:
            raise TargetError(
                f"the NPU of {self.name} does not run a model of one op: {error}; mend its "
                f"libraries in {HOME} and use LiteRT's own benchmark_model, or leave the NPU out "
                "with --devices GPU"
            ) from None

    def run(self, job: Job) -> Outputs:
        self._push([job])
        if not self.returns_outputs:
            for call in job.calls[: job.timed]:
                self._benchmark(job, call, 0, 0)
            return []
        if self._timer == CLASSIC_BENCHMARK:
            ports = outputs.output_tensors(job)
            return [self._saved(job, call, ports[call.subgraph]) for call in job.calls]
        self._phone.push({(file := f"{self._folder}/plain.tflite"): outputs.plainly_named(job)})
        return [self._printed(job, call, file) for call in job.calls]

    def time(self, jobs: Sequence[Job], pace: Pace) -> list[list[float]]:
        self._push(jobs)
        seconds = max(_TIMED_BATCHES * pace.batch_seconds, pace.seconds / pace.rounds / len(jobs))
        lengths = _WARM_UP_BATCHES * pace.batch_seconds, seconds
        times: list[list[float]] = [[] for _ in jobs]
        for _ in range(pace.rounds):
            for rounds, job in zip(times, jobs, strict=True):
                calls = job.calls[: job.timed]
                rounds.append(sum(self._benchmark(job, call, *lengths) for call in calls))
        return times

    def _saved(self, job: Job, call: Call, ports: list[Tensor]) -> list[Array]:
        """From exactly one run, since a second would change a model's state."""
        saved, flags = f"{self._folder}/outputs", self._benchmark_flags(job, call)
        flags |= {"warmup_runs": 0, "warmup_min_secs": 0, "num_runs": 1, "min_secs": 0}
        flags |= outputs.layer_flags(call, self._fed(call)) | {"output_filepath": saved}
        self._executed(self._timer, flags, job)
        return outputs.from_bytes(self._phone.pull(saved), ports)

    def _printed(self, job: Job, call: Call, file: str) -> list[Array]:
        self._fed(call)
        flags = {"graph": file, "input_dir": self._folder} | outputs.printing_flags(job, call)
        if "NPU" in job.accelerators:
            flags |= {"dispatch_library_dir": HOME, "compiler_plugin_library_dir": HOME}
        ports = outputs.output_tensors(job)[call.subgraph]
        return outputs.from_log(self._executed(RUN_MODEL, flags, job), ports)

    def _fed(self, call: Call) -> list[str]:
        files = {
            f"{self._folder}/{name}.raw": raw for name, raw in outputs.raw_inputs(call).items()
        }
        self._phone.push(files)
        return [*files]

    def _benchmark_flags(self, job: Job, call: Call) -> dict[str, object]:
        flags: dict[str, object] = {"graph": self._files[job], "num_threads": job.threads}
        flags |= {"signature_to_run_for": call.key} if call.key else {}
        return flags | _accelerator_flags(job)

    def _benchmark(self, job: Job, call: Call, warm_up: float, seconds: float) -> float:
        flags = self._benchmark_flags(job, call)
        flags |= {"warmup_runs": 2, "warmup_min_secs": warm_up, "num_runs": 3, "min_secs": seconds}
        if (us := timed_us(log := self._executed(self._timer, flags, job))) is None:
            raise _failure(self._timer, log, job)
        return max(us, 0.5)  # it counts whole microseconds

    def _executed(self, program: str, flags: Mapping[str, object], job: Job) -> str:
        """Its log."""
        limit = self.patience.left
        command = ["env", f"LD_LIBRARY_PATH={HOME}", f"ADSP_LIBRARY_PATH={HOME}"]
        command += [] if limit is None else ["timeout", str(max(1, math.ceil(limit)))]
        # No argument can hold a NUL. Without the rest of its key, the signature is not found.
        command += [
            f"{HOME}/{program}",
            *(f"--{k}={v}".partition("\0")[0] for k, v in flags.items()),
        ]
        code, log = self._phone.shell(command, None if limit is None else limit + ADB_SECONDS)
        if code == _TIMED_OUT:
            raise self.patience.exceeded()
        if (ended := Exit(code).behind_shell()).code < 0:
            raise NativeError(f"LiteRT crashed ({ended.cause})")
        if code:
            raise _failure(program, log, job)
        if cause := fallback_in(log, job.accelerators):
            raise DeviceUnavailable(f"{program} fell back to the CPU: {cause}")
        return log

    def _push(self, jobs: Sequence[Job]) -> None:
        if not self._has_folder:
            self._has_folder = True
            self._phone.shell(["mkdir", "-p", self._folder])
        if stale := [job for job in self._files if job not in jobs][:-_KEPT_FILES]:
            self._phone.shell(["rm", "-f", *(self._files.pop(job) for job in stale)])
        for job in jobs:
            if not (remote := self._files.pop(job, "")):
                remote = f"{self._folder}/{next(self._numbers)}.tflite"
                self._phone.push({remote: job.content})
            self._files[job] = remote


def _failure(program: str, log: str, job: Job) -> RuntimeFailure:
    errors = re.findall(r"^(?:ERROR: (?:\[.*?\] )?|E\d{4} .*?\] )(.+)$", log, re.M)
    kind = RuntimeFailure if job.accelerators == ("CPU",) else DeviceUnavailable
    return kind(f"{program} failed: {(errors[0] if errors else last_words(log)).strip()}")


def timed_us(output: str) -> float | None:
    """From the last line of statistics; the one before is the warm-up's. Only later builds give a
    median, and if all runs took equally long, there is no average either."""
    lines = re.findall(r"^(?:INFO: )?count=\d+ .*", output, re.M)
    figures = (re.search(rf"\b{key}={_NUMBER}", line) for line in lines[-1:] for key in _FIGURES)
    return next((float(found[1]) for found in figures if found), None)


def fallback_in(output: str, accelerators: Sequence[str]) -> str | None:
    """What shows that the times are not those of the accelerators. Of several, one may rightly be
    left with no op."""
    asked = [name for name in accelerators if name in _FALLBACKS]
    for name in asked:
        if found := re.search(_FALLBACKS[name], output):
            return found[0].strip()
    applied = re.findall(r"Replacing [1-9]\d* out of \d+ node\(s\) with delegate \((\w+)", output)
    is_used = any(re.match(_DELEGATES[name], delegate) for name in asked for delegate in applied)
    if asked and applied and not is_used:
        return f"the {' and the '.join(asked)} took no op"
    return None


def _accelerator_flags(job: Job) -> dict[str, object]:
    flags: dict[str, object] = {}
    if "GPU" in job.accelerators:
        flags["use_gpu"] = "true"
        if not job.float16:
            flags |= {"gpu-precision": "fp32", "gpu_precision_loss_allowed": "false"}
    if "NPU" in job.accelerators:
        flags |= {"use_npu": "true", "dispatch_library_path": HOME}
        flags["compiler_plugin_library_path"] = HOME
    if "CPU" not in job.accelerators:
        flags |= {"use_cpu": "false", "require_full_delegation": "true"}
    return flags
