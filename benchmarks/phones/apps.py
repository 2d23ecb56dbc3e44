"""Times of 18 models that apps ship, on one thread and four, and on the GPU in both precisions.

They are Hugo Cornellier's, from test/benchmark/ in hugocornellier/flutter_litert (Apache-2.0): each
is a median of 15 calls. `times/` has those that the shared tables lack. Four threads, and the
iPhone's Metal delegate, are the `Interpreter`'s `invoke`. The rest are `CompiledModel`'s, and
include the app's copies of inputs and outputs.

The folder of models holds each as NAME.tflite, by its name in the tables:

  face_*, iris_landmark, selfie_segmenter*    hugocornellier/face_detection_tflite at 43fad2f
  hand_detection, canned_gesture_classifier   hugocornellier/hand_detection at 4b6a639
  pose_landmark_lite                          hugocornellier/pose_detection at fcf97cf
  hand_landmark_full                          Google's wheel mediapipe 0.10.14; the same bytes
  pose_landmark_full, pose_landmark_heavy     Google's npm package @mediapipe/pose 0.5.1675469404
  yolov8n_float32, efficientdet_*             rebuilt by `rebuild_apps.py`

The last two lines are not the very files that were timed. `selfie_multiclass` is missing.
"""

from pathlib import Path

from benchmarks.phones.measurements import FLOAT, Timing, model_files, rows

TIMES = Path(__file__).parent / "times"
MANY_THREADS = 4
ONE, MANY = "compiled_cpu_ms", "xnnpack_4t_ms"
GPU_COLUMNS = {"float16": "gpu_fp16_ms", "float32": "gpu_fp32_ms"}
_SAME_FILE = {"face_detection_short_range": "face_detection_front"}


def app_rows(tables: Path, phone: str) -> list[dict[str, str]]:
    own = TIMES / f"{phone}.tsv"
    return rows(own if own.exists() else tables / own.name)


def network_of(model: str) -> str:
    """Two names for one file count as one network, so that they leave a fit together."""
    return _SAME_FILE.get(model, model)


def app_timings(tables: Path, models: Path, phone: str) -> list[Timing]:
    """Those whose files are in the folder. A time that was rounded to zero fits nothing."""
    files, found = model_files(models), []
    runs = {
        ONE: ("CPU", 1, False),
        MANY: ("CPU", MANY_THREADS, False),
        **{column: ("GPU", 1, name == "float32") for name, column in GPU_COLUMNS.items()},
    }
    for row in app_rows(tables, phone):
        for column, (device, *how) in runs.items():
            if (path := files.get(row["model"])) and (us := 1000 * float(row[column] or 0)):
                found.append(Timing(network_of(row["model"]), FLOAT, device, us, path, *how))
    return found


def long_runs(tables: Path, phone: str) -> list[tuple[float, float]]:
    """Microseconds on one thread and on many, of the models that take 10 ms or more. Those spend
    little on waking threads, so their gain can be fitted without their files."""
    pairs = [(1000 * float(row[ONE]), 1000 * float(row[MANY])) for row in app_rows(tables, phone)]
    return [pair for pair in pairs if pair[0] >= 10_000]
