import pytest

from tac_opt.formulation.cost_file import load_costs
from testkit.graphs import chain


@pytest.fixture
def model(tmp_path):
    return chain(tmp_path, "ABS", "NEG", "ABS", names=["a, b", "c", "d"])


@pytest.fixture
def output(tmp_path):
    return tmp_path / "costs.json"


@pytest.fixture
def measure(command, output):
    def run(model, *flags):
        result = command("measure", model, "-o", output, *flags)
        assert result.exit_code == 0, result.stderr
        return load_costs(output, model).devices, result.stderr

    return run


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "profile"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
