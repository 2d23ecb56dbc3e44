"""The classic GPU delegate, as a backend sees it under each runtime."""

from tac_opt.backends.claims import takes
from tac_opt.backends.gpu.backend import Gpu
from tac_opt.backends.runtimes import COMPILED_MODEL, INTERPRETER, Loaders
from tac_opt.hardwares.profile import load_profile
from tac_opt.model import Model
from tests.hardwares.single_ops import op, tensor


def test_each_runtime_has_its_own_rules_at_the_phones_prices():
    own_rule = {"ops": ["TANH"], "max_rank": 2}
    phone = load_profile("galaxy-s25", {"GPU.rules": [own_rule]}).devices["GPU"]
    both = Gpu().as_loaded(phone, Loaders((INTERPRETER,)), Model([]))
    classic, accelerator = (Gpu().as_run(both, each) for each in (INTERPRETER, COMPILED_MODEL))
    only_classic, only_accelerator = op("RELU_0_TO_1", tensor()), op("CEIL", tensor())
    for device, verdicts in [(both, [0, 0]), (classic, [1, 0]), (accelerator, [0, 1])]:
        assert [takes(device, only_classic), takes(device, only_accelerator)] == verdicts
        assert not takes(device, op("TANH", tensor()))
        assert device.op_cost(only_classic) == phone.op_cost(only_classic)
