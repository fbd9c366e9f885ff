"""In a temporary home, with programs that only note how they were called."""

import plistlib
import stat
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from warmslot.cli import app

LINGERING = """#!/bin/sh
echo "$@" >> "$HOME/calls"
case $1 in
    bootout) echo 2 > "$HOME/looks" ;;
    print) read -r left < "$HOME/looks"; [ "$left" -gt 0 ] && echo $((left - 1)) > "$HOME/looks" ;;
esac
"""
"""A `launchctl` that still knows the label for two looks after each `bootout`."""


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("systemctl", "launchctl"):
        (tmp_path / name).write_text('#!/bin/sh\necho "$@" >> "$HOME/calls"\necho "$FAULT" >&2\n[ -z "$FAULT" ]\n')
        (tmp_path / name).chmod(0o700)
    variables = {"HOME": tmp_path, "PATH": tmp_path, "XDG_CONFIG_HOME": tmp_path / ".config", "OTHER": "unused"}
    for name, value in (variables | {"ANN_KEY": 'a"b\\c 5%'}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    Path("my $5 100%.yaml").write_text('models: {chat: {model: "hf:a/b"}}\napi_keys: ["${ANN_KEY}"]\n')
    return tmp_path


@pytest.fixture
def unit(home, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Linux")
    return home / ".config/systemd/user/warmslot.service"


def calls(home):
    return (home / "calls").read_text().replace("--user ", "").splitlines()


def test_a_unit_is_installed_replaced_and_removed(home, unit):
    assert run("service", "install", "--listen", "127.0.0.1:9").exit_code == 0
    assert "http://127.0.0.1:8080/ui" in run("service", "install", "-c", "my $5 100%.yaml").output
    lines = unit.read_text().splitlines()
    assert f'ExecStart=":{sys.executable}" "-m" "warmslot" "serve" "--config" "{home}/my $5 100%%.yaml"' in lines
    assert r'Environment="ANN_KEY=a\"b\\c 5%%"' in lines
    assert ("OTHER" in unit.read_text(), stat.S_IMODE(unit.stat().st_mode)) == (False, 0o600)
    assert (run("service", "remove").exit_code, unit.exists()) == (0, False)
    start, stop = ["daemon-reload", "enable --now warmslot"], "disable --now warmslot"
    assert calls(home) == [*start, stop, *start, stop, "daemon-reload"]
    assert "No service" in run("service", "remove").output


def test_credentials_are_kept_if_the_configuration_needs_them(unit, monkeypatch):
    names = ("AWS_SECRET_ACCESS_KEY", "KUBECONFIG")
    for name in names:
        monkeypatch.setenv(name, "value")
    Path("team.yaml").write_text(
        "models: {chat: {kubernetes: {service: workers}}}\ncache: {shared: 's3://team', shared_secret: secret}"
    )
    run("service", "install")
    assert not any(name in unit.read_text() for name in names)
    run("service", "install", "-c", "team.yaml")
    assert all(f"{name}=value" in unit.read_text() for name in names)


def test_an_agent_is_installed_and_removed(home, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    run("service", "install", "-c", "my $5 100%.yaml")
    agent = plistlib.loads((path := home / "Library/LaunchAgents/warmslot.plist").read_bytes())
    assert agent["ProgramArguments"][-2:] == ["--config", f"{home}/my $5 100%.yaml"]
    assert agent["EnvironmentVariables"]["ANN_KEY"] == 'a"b\\c 5%'
    (home / "launchctl").write_text(LINGERING)
    assert run("service", "install").exit_code == 0
    run("service", "remove")
    stop = ["bootout", "print", "print", "print"]
    assert ([call.split()[0] for call in calls(home)], path.exists()) == (["bootstrap", *stop] * 2, False)


def test_a_bad_configuration_or_a_unit_of_the_users_own_changes_nothing(home, unit):
    assert (run("service", "install", "-c", "absent.yaml").exit_code, unit.exists()) == (1, False)
    unit.parent.mkdir(parents=True)
    unit.write_text("[Unit]")
    for action in ("install", "remove"):
        assert "left alone" in run("service", action).output
    assert (unit.read_text(), (home / "calls").exists()) == ("[Unit]", False)


def test_a_manager_that_fails_or_is_missing_is_named(home, unit, monkeypatch):
    monkeypatch.setenv("FAULT", "Failed to connect to bus")
    failed = run("service", "install")
    assert (failed.exit_code, "Failed to connect to bus" in failed.output) == (1, True)
    (home / "systemctl").unlink()
    assert "no `systemctl`" in run("service", "install").output
    assert (run("service", "remove").exit_code, unit.exists()) == (0, False)


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert run("--version").output == f"warmslot {project['version']}\n"


def test_the_service_gets_every_option_of_serve(home, unit):
    options = ["--model", "hf:a/b", "--preset", "agent", "--context", "512", "--", "--threads", "2"]
    assert run("service", "install", *options).exit_code == 0
    assert " ".join(f'"{word}"' for word in ["serve", *options]) in unit.read_text()
