"""An Android phone over adb. LiteRT's `benchmark_model` times files there, and returns no outputs.

The flags and the output follow litert/tools/benchmark_litert_model.h and
tflite/tools/benchmark/benchmark_model.cc. That program only warns of a flag that it does not know,
so TensorFlow Lite's older build of it serves too. Both fall back to the CPU and still succeed,
which only their log tells.
"""

import math
import os
import re
import secrets
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np

from tac_opt.base import first_few
from tac_opt.base.errors import TargetError
from tac_opt.base.isolation import NativeError
from tac_opt.base.processes import Exit, last_line, run_to_end
from tac_opt.model import Op, Quantization, Tensor
from tac_opt.runtime.engines import DeviceUnavailable, RuntimeFailure
from tac_opt.runtime.targets.job import Call, Job, Outputs, one_op_job
from tac_opt.runtime.targets.target import JOB_FAILURES, Pace, Patience, Target

HOME = "/data/local/tmp"
_PROGRAM = f"{HOME}/benchmark_model"
_DOWNLOAD = "https://storage.googleapis.com/litert/binaries/latest/{}/benchmark_model"
_STATUS = "tac-opt-status:"  # older phones do not pass on an exit code
_TIMED_OUT = 124
_ADB_SECONDS, _PUSH_SECONDS, _CLEAN_UP_SECONDS = 30, 1200, 10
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
_STATES = {
    "unauthorized": "unlock it, and allow USB debugging from this computer",
    "offline": "connect it again",
    "no": "this user may not open its USB port; add a udev rule for it",  # "no permissions"
}


class AndroidTarget(Target):
    """A phone, which gets each file in a folder that is removed afterwards."""

    returns_outputs = times_copies = False

    def __init__(self, patience: Patience, serial: str | None = None) -> None:
        if (adb := shutil.which("adb")) is None:
            raise TargetError(
                "--target: there is no adb on the PATH; install Android's SDK Platform-Tools, or "
                "your system's package adb"
            )
        self._serial = _chosen_phone(adb, serial or os.environ.get("ANDROID_SERIAL"))
        super().__init__(f"the phone {self._serial}", patience)
        self._adb, self.flags = [adb, "-s", self._serial], ["--target", f"adb:{self._serial}"]
        self._folder = f"{HOME}/tac-opt-{secrets.token_hex(6)}"
        self._files: dict[Job, str] = {}
        self._numbers = count()
        self._has_folder = False
        if self._shell(["test", "-x", _PROGRAM])[0]:
            is_emulator = "x86_64" in self._property("ro.product.cpu.abi")
            url = _DOWNLOAD.format("android_x86_64" if is_emulator else "android_arm64")
            raise TargetError(
                f"{self.name} has no {_PROGRAM} that may be run; download {url}, then run "
                f"`adb push benchmark_model {HOME}` and `adb shell chmod +x {_PROGRAM}`"
            )

    def close(self) -> None:
        if self._has_folder:
            with suppress(TargetError):
                self._shell(["rm", "-rf", self._folder], _CLEAN_UP_SECONDS)
        self._has_folder, self._files = False, {}

    @cached_property
    def system(self) -> str:
        return f"{self._property('ro.product.model') or 'Android'} with benchmark_model"

    def lacks(self, accelerator: str) -> str | None:
        if accelerator != "NPU":
            return super().lacks(accelerator)
        files = self._shell(["ls", HOME])[1]
        if "libLiteRtDispatch_" in files and "libLiteRtCompilerPlugin_" in files:
            self._try_the_npu()
            return None
        return (
            f"{self.name} has no NPU libraries in {HOME}: LiteRT's libLiteRtDispatch and "
            "libLiteRtCompilerPlugin for its chip, and the vendor's own"
        )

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
        for call in job.calls[: job.timed]:
            self._benchmark(job, call, 0, 0)
        return []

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

    def _benchmark(self, job: Job, call: Call, warm_up: float, seconds: float) -> float:
        flags: dict[str, object] = {"graph": self._files[job], "num_threads": job.threads}
        flags |= {"warmup_runs": 2, "warmup_min_secs": warm_up, "num_runs": 3, "min_secs": seconds}
        flags |= {"signature_to_run_for": call.key} if call.key else {}
        flags |= _accelerator_flags(job)
        limit = self.patience.left
        command = ["env", f"LD_LIBRARY_PATH={HOME}", f"ADSP_LIBRARY_PATH={HOME}"]
        command += [] if limit is None else ["timeout", str(max(1, math.ceil(limit)))]
        # No argument can hold a NUL. Without the rest of its key, the signature is not found.
        command += [_PROGRAM, *(f"--{k}={v}".partition("\0")[0] for k, v in flags.items())]
        code, output = self._shell(command, None if limit is None else limit + _ADB_SECONDS)
        if code == _TIMED_OUT:
            raise self.patience.exceeded()
        if (ended := Exit(code).behind_shell()).code < 0:
            raise NativeError(f"LiteRT crashed ({ended.cause})")
        if code or (us := timed_us(output)) is None:
            errors = re.findall(r"^ERROR: (?:\[.*?\] )?(.+)$", output, re.M)
            cause = errors[0] if errors else _last_line(output)
            failure = RuntimeFailure if job.accelerators == ("CPU",) else DeviceUnavailable
            raise failure(f"benchmark_model failed: {cause.strip()}")
        if cause := fallback_in(output, job.accelerators):
            raise DeviceUnavailable(f"benchmark_model fell back to the CPU: {cause}")
        return max(us, 0.5)  # it counts whole microseconds

    def _push(self, jobs: Sequence[Job]) -> None:
        if not self._has_folder:
            self._has_folder = True
            self._shell(["mkdir", "-p", self._folder])
        if stale := [job for job in self._files if job not in jobs][:-_KEPT_FILES]:
            self._shell(["rm", "-f", *(self._files.pop(job) for job in stale)])
        for job in jobs:
            self._files[job] = self._files.pop(job, "") or self._copied(job.content)

    def _copied(self, content: bytes) -> str:
        remote = f"{self._folder}/{next(self._numbers)}.tflite"
        with tempfile.TemporaryDirectory() as folder:
            (local := Path(folder, "model.tflite")).write_bytes(content)
            code, output = _run([*self._adb, "push", str(local), remote], _PUSH_SECONDS)
        if code:
            self._shell(["true"])  # says so if the phone is gone
            raise TargetError(f"cannot copy a file to {self.name}: {_last_line(output)}")
        return remote

    def _property(self, name: str) -> str:
        code, output = self._shell(["getprop", name])
        return "" if code else output.strip()

    def _shell(self, words: list[str], seconds: float | None = _ADB_SECONDS) -> tuple[int, str]:
        line = f"{shlex.join(words)} 2>&1; echo {_STATUS}$?"
        output = _run([*self._adb, "shell", line], seconds)[1]
        if (found := re.search(rf"(.*){_STATUS}(\d+)", output, re.DOTALL)) is None:
            cause = f": {_last_line(output)}" if re.search("^(adb|error):", output, re.M) else ""
            raise TargetError(f"lost the connection to {self.name}{cause}")
        return int(found[2]), found[1]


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


def _chosen_phone(adb: str, serial: str | None) -> str:
    # This may start adb's server, which other programs share, and which must live on.
    code, output = _run([adb, "devices"], _ADB_SECONDS, is_tied=False)
    if code:
        raise TargetError(f"adb cannot list the phones: {_last_line(output)}")
    states = dict(re.findall(r"^([^\t\n]+)\t(\w+)", output, re.M))
    if not states:
        raise TargetError("adb sees no phone; connect one, and turn on its USB debugging")
    listed = first_few([*states])
    if serial is None and len(states) > 1:
        raise TargetError(f"adb sees several phones ({listed}); name one with --target adb:SERIAL")
    if (serial := serial or next(iter(states))) not in states:
        raise TargetError(f"adb sees no phone {serial!r}, only {listed}")
    if (state := states[serial]) != "device":
        raise TargetError(f"the phone {serial} is not ready: {_STATES.get(state, state)}")
    return serial


def _run(command: list[str], seconds: float | None, is_tied: bool = True) -> tuple[int, str]:
    done = run_to_end(command, seconds, is_tied=is_tied, stderr=subprocess.STDOUT)
    return done.code, "adb: no answer" if done.exceeded else done.out


def _last_line(output: str) -> str:
    return last_line(output) or "no message"
