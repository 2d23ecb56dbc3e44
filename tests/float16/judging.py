"""Deploys for the GPU, and judges by the interpreter and by real float16."""

import numpy as np

import tac_opt
from tac_opt.runtime.litert import CpuModel
from tac_opt.runtime.targets.hosted import LocalTarget
from tac_opt.runtime.targets.job import ON_CPU, feed_of, make_job
from tac_opt.runtime.targets.target import Patience
from tac_opt.tflite.reader import read_model
from testkit.faulty_models import EAGER

REPAIRS = {"Rescale", "SafeNorm", "StagedMean", "StagedProduct", "FiniteMask"}


def deploy(model, samples=None, **settings):
    settings = {"devices": "GPU", "overrides": EAGER} | settings
    return tac_opt.solve(model, deploy=model.with_name("fast.tflite"), inputs=samples, **settings)


def repairs(plan):
    return REPAIRS.intersection(plan.rewriting.ops)


def calls_of(samples):
    with np.load(samples) as arrays:
        return [list(values) for values in zip(*(arrays[name] for name in arrays), strict=True)]


def on_cpu(file, calls):
    model = CpuModel(file)
    return np.array([model(inputs)[0] for inputs in calls])


def error_on(target, model, file, calls, float16=True):
    """Of the worst call, against the input on the CPU."""
    deployed = read_model(file)
    feeds = [feed_of(deployed, inputs) for inputs in calls]
    outputs = target.run(make_job(deployed, feeds, ("GPU", *ON_CPU), float16=float16))
    pairs = zip(on_cpu(model, calls).astype(float), outputs, strict=True)
    errors = [np.linalg.norm(a.ravel() - b[0].ravel()) / np.linalg.norm(a) for a, b in pairs]
    return np.nan_to_num(np.max(errors), nan=np.inf)


def local_target():
    return LocalTarget(Patience(300, ""))
