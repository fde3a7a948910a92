import pytest

import convengine as ce
from tests.support import ROOT, assert_conv, normal

X, W = normal(1, 4, 6, 6), normal(4, 4, 3, 3)


@pytest.mark.parametrize(
    ("name", "backends", "tunings"),
    [("cpu", {"onednn", "simd"}, 1), ("reference", {"reference"}, 1), ("deterministic", {"simd"}, 0)],
)
def test_a_ready_config_switches_the_backend_with_no_change_of_code(name, backends, tunings, monkeypatch):
    monkeypatch.setenv("CONVENGINE_CONFIG", str(ROOT / "configs" / f"{name}.toml"))
    assert_conv(ce.conv(X, W), X, W)
    assert ce.default_engine().plan("conv", X, W).backend in backends
    assert ce.default_engine().stats().tunings == tunings


def test_variables_override_the_file_and_an_explicit_config_ignores_both(tmp_path, monkeypatch):
    (tmp_path / "own.toml").write_text(
        'precision = "strict"\n[cache]\ncapacity = 7\nmode = "read_only"\npath = "a/b.db"'
    )
    for name, value in {
        "CONFIG": str(tmp_path / "own.toml"),
        "CACHE__MODE": "memory",
        "BACKENDS": "onednn, reference",
        "EXCLUDE": "*(a=1,b=2),unfuse",
        "WORKSPACE_LIMIT": "2 MiB",
        "DETERMINISTIC": "1",
        "BUILD_FOLDER": "not a setting",
    }.items():
        monkeypatch.setenv(f"CONVENGINE_{name}", value)
    assert ce.default_engine().config == ce.Config(
        backends=["onednn", "reference"],
        exclude=["*(a=1,b=2)", "unfuse"],
        precision="strict",
        deterministic=True,
        workspace_limit=2**21,
        cache={"capacity": 7, "mode": "memory", "path": tmp_path / "a" / "b.db"},
    )
    assert ce.Engine(ce.Config()).config.cache.mode == "read_write"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"backend": ["onednn"]}, "the field 'backend' is unknown. Did you mean 'backends'"),
        ({"cache": {"capacty": 1}}, "cache: the field 'capacty' is unknown. Did you mean 'capacity'"),
        ({"backends": ["onedn"]}, "'onedn' is unknown. Did you mean 'onednn'"),
        ({"backends": []}, "backends is"),
        ({"backends": "onednn"}, "backends is 'onednn'"),
        (
            {"selection": "fast"},
            "selection is 'fast': input should be 'tune', 'borrow', 'heuristic' or 'cached_only'",
        ),
        ({"workspace_limit": "1 parsec"}, "workspace_limit is '1 parsec': expected a number of bytes"),
        ({"workspace_limit": -1}, "workspace_limit is -1"),
        ({"workspace_limit": True}, "workspace_limit is True"),
        ({"tuning_budget": float("nan")}, "tuning_budget is nan"),
        ({"cache": {"capacity": 0}}, "cache.capacity is 0"),
    ],
)
def test_a_bad_field_is_named(fields, message):
    with pytest.raises(ce.ConfigError, match=message):
        ce.Engine(ce.Config(**fields))


def test_a_bad_variable_or_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVENGINE_CACHE__MOED", "memory")
    with pytest.raises(ce.ConfigError, match=r"CONVENGINE_CACHE__MOED: .*Did you mean 'mode'"):
        ce.conv(X, W)
    for content, message in (
        (None, "No such file"),
        (b"a = ", "not valid TOML"),
        (b"\xe9", "not valid text"),
        (b"a = 1", "'a' is unknown"),
    ):
        path = tmp_path / "bad.toml"
        if content:
            path.write_bytes(content)
        with pytest.raises(ce.ConfigError, match=f"bad.toml: .*{message}"):
            ce.Config.load(path)
