import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import bpfast
from bpfast.cli import cli

ROOT = Path(__file__).resolve().parents[1]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def require_available(is_available, reason):
    """Skip the test if a dependency is missing. In CI, which installs them all, fail instead."""
    if not is_available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def run_python(*arguments, cwd=None, check=True, **environment):
    """Run Python in a subprocess. An environment value of None unsets the variable."""
    child_environment = {
        name: str(value) for name, value in (os.environ | environment).items() if value is not None
    }
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=child_environment,
        text=True,
        capture_output=True,
        timeout=600,
    )
    assert process.returncode == 0 or not check, process.stdout + process.stderr
    return process


@pytest.fixture(autouse=True)
def isolate_output_ledger(tmp_path_factory, monkeypatch):
    """Give each test its own output ledger, so that overwrite checks are independent."""
    directories = [tmp_path_factory.mktemp("ledger")]
    monkeypatch.setattr("bpfast.cli.overwrite_check._list_ledger_directories", lambda: directories)


@pytest.fixture(scope="session")
def shared():
    require_available(
        (ROOT.parent / "shared").is_dir(), "the reference files in ../shared are missing"
    )
    return ROOT.parent / "shared"


@pytest.fixture(scope="session")
def digits():
    X, y = bpfast.load_digits()
    X.flags.writeable = y.flags.writeable = False
    return X, y


@pytest.fixture(scope="session")
def digits_model(digits):
    return bpfast.train(*digits, lam=1, iters=50)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Invoke the CLI in an empty directory. With --json, `result.json` is the parsed output."""
    monkeypatch.chdir(tmp_path)

    def invoke_cli(*arguments, status=0):
        result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        if "--json" in arguments and result.stdout:
            result.json = json.loads(result.stdout)
        return result

    return invoke_cli
