import os
from datetime import timedelta
from pathlib import Path

import pytest

import safe_accelerate
from safe_accelerate import settings


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SAFE_ACCELERATE")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(settings, "_configured", {})
    monkeypatch.setattr(settings, "_unknown_names_seen", set())
    monkeypatch.setattr(settings, "current", settings.Settings())


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        *[("timeout", typed, 90) for typed in ("90", "90s", " 90 S ", "1.5m", "1m30s", "'90'", "90 seconds", "90.0\r")],
        ("max_wait", "2h", 7200),
        ("probe_timeout", "10 min", 600),
        ("timeout", "", None),
        *[("strict", typed, True) for typed in ("1", "TRUE", "Yes", "on ")],
        *[("observe", typed, False) for typed in ("0", "False", "NO", "off")],
        ("transport", "Gloo_Weights", "gloo-weights"),
        ("disable", "Drift, data  device-map,", {"drift", "data", "device_map"}),
        ("disable", "none", set()),
        ("report_dir", "~/my reports", Path.home() / "my reports"),
    ],
)
def test_values_as_people_type_them(monkeypatch, name, typed, value):
    monkeypatch.setenv(f"SAFE_ACCELERATE_{name.upper()}", typed)
    settings.load()
    assert getattr(settings.current, name) == value


@pytest.mark.parametrize(
    ("name", "typed", "accepts"),
    [
        *[("timeout", typed, "10m") for typed in ("soon", "0", "-5", "nan", "inf", "1e30", "5 parsecs", "1,5m", True)],
        ("strict", "maybe", "true"),
        ("transport", "nccl", "gloo-weights"),
        ("disable", "hang", "hangs"),
    ],
)
def test_a_bad_value_names_the_setting_and_changes_nothing(monkeypatch, name, typed, accepts):
    with pytest.raises(ValueError, match=f"{name} takes .*{accepts}"):
        safe_accelerate.configure(max_wait=5, **{name: typed})
    settings.load()
    assert settings.current == settings.Settings(report_dir=settings.current.report_dir)
    monkeypatch.setenv(f"SAFE_ACCELERATE_{name.upper()}", str(typed))
    with pytest.raises(ValueError, match=f"SAFE_ACCELERATE_{name.upper()} takes"):
        settings.load()


def test_an_unknown_name_gets_one_warning_with_the_nearest(monkeypatch, caplog):
    monkeypatch.setenv("SAFE_ACCELERATE_TIMOUT", "5")
    settings.load()
    settings.load(strickt=True)
    assert [message.split()[-1] for message in caplog.messages] == ["SAFE_ACCELERATE_TIMEOUT?", "strict?"]


def test_configure_overrides_the_environment_until_it_is_given_none(monkeypatch):
    monkeypatch.setenv("SAFE_ACCELERATE_TIMEOUT", "5")
    safe_accelerate.configure(timeout=timedelta(hours=3))
    safe_accelerate.configure(strict=True)
    assert (settings.current.limit(600), settings.current.longest_wait(600)) == (10800, 10800)
    safe_accelerate.configure(timeout=None)
    assert (settings.current.limit(600), settings.current.longest_wait(600)) == (5, 7200)


def test_bad_arguments_to_the_other_names():
    with pytest.raises(ValueError, match=r"patience\(\) takes a duration"), safe_accelerate.patience("long"):
        pass
    with pytest.raises(TypeError, match="takes a function"):
        safe_accelerate.on_failure("upload")


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("00:30:00", 1800), ("30:15", 1815), ("1-12", 129_600), ("1-02:03", 93_780), ("1-0:0:5", 86_405)],
)
def test_durations_as_slurm_writes_them(typed, seconds):
    assert settings.duration("TIMEOUT", typed) == seconds


@pytest.mark.parametrize(
    ("typed", "command"),
    [
        ('curl -d @- "$URL"', 'curl -d @- "$URL"'),
        ('"curl -d @- x" \r\n', "curl -d @- x"),
        ("'cat' >> 'a b'", "'cat' >> 'a b'"),
        ('""', None),
    ],
)
def test_a_command_keeps_its_own_quotes(typed, command):
    assert settings._command("ON_FAILURE", typed) == command


def test_a_command_that_is_not_one_is_refused_and_its_arguments_are_never_shown():
    for value, says in [(print, "call on_failure"), ("echo 'a", "cannot be parsed")]:
        with pytest.raises(ValueError, match=says):
            settings._command("ON_FAILURE", value)
    assert settings.Settings(on_failure="curl https://hook/token").in_words()["ON_FAILURE"] == "curl ..."
