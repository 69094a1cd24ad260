"""Points the real client at a Hub on loopback, and makes evidence to share. PYTEST_DONT_REWRITE"""

import os
import types
from dataclasses import replace

import huggingface_hub
import pytest
import torch
from hub_server import REPO, Hub

from popcorn import KERNELS
from popcorn.bench.cli import main
from popcorn.declare.plan import usual_case
from popcorn.evidence.record import Timing
from popcorn.evidence.store import Store


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The client reads its variables on import, so this process needs its constants set as well."""
    server, home = Hub(), tmp_path / "huggingface"
    for name in [name for name in os.environ if name.upper().startswith(("HF_", "HUGGING")) or "PROXY" in name.upper()]:
        monkeypatch.delenv(name)
    variables = {"HF_ENDPOINT": server.url, "HF_HOME": home, "HF_HUB_DISABLE_TELEMETRY": 1}
    # A request for any other host would end at this server too.
    variables |= {"HTTP_PROXY": server.url, "HTTPS_PROXY": server.url, "NO_PROXY": "127.0.0.1"}
    for name, value in (variables | {"POPCORN_REPORTS_REPO": REPO, "POPCORN_SKIP_REPORTS": 1}).items():
        monkeypatch.setenv(name, str(value))
    constants = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        "HF_HUB_DISABLE_XET": True,
    }
    for name, value in constants.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    # Before 1.0, this module has a copy of its own.
    template = "HUGGINGFACE_CO_URL_TEMPLATE"
    monkeypatch.setattr(f"huggingface_hub.file_download.{template}", constants[template], raising=False)
    hasty = types.SimpleNamespace(sleep=lambda seconds: None)
    for module in ("huggingface_hub.utils._http", "popcorn.bench.hub.remote"):
        monkeypatch.setattr(f"{module}.time", hasty)
    # The second is its name before 1.0.
    close_session = getattr(huggingface_hub, "close_session", None) or huggingface_hub.utils.reset_sessions
    close_session()
    yield server
    close_session()
    server.close()


@pytest.fixture
def popcorn_says(capsys):
    def popcorn_says(*args, code=0):
        returned, (out, err) = main(list(map(str, args))), capsys.readouterr()
        assert returned == code, err + out
        return err + out

    return popcorn_says


def record(impl="torch", us=10.0, rows=8, op="softmax", **fields):
    definition = KERNELS[op].definition
    case = usual_case(definition.spec, dict.fromkeys(definition.spec.dims, 64) | {"...": rows}, "float32", False)
    made = definition.record(definition.named(impl), case, torch.device("cpu"), "pass", "")
    return replace(made, **{"thorough": True, "timing": Timing(us, 0.0)} | fields)


def tree(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def as_files(folder, *records):
    Store(folder).append(records)
    return tree(folder)
