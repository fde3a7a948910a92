"""Configs, workloads, exports and models: as people save them, as a fuzzer spoils them, and as mere data."""

import contextlib
import json
import sqlite3

import onnx
import pytest
from hypothesis import strategies as st

import convengine as ce
from convengine.cli import main
from convengine.cli.onnx_layers import read_onnx
from convengine.cli.workloads import PASSES, problems_of, read_workload
from convengine.ir.notation import parse_problem
from convengine.planning.store import read_export
from tests.fakes import FakeBackend
from tests.strategies import check_all, lines
from tests.support import ROOT, assert_conv, normal, run_python, stored_engine
from tests.test_onnx_layers import onnx_model

X, W = normal(1, 4, 6, 6), normal(4, 4, 3, 3)
LAYER = {
    "name": "étage",
    "op": "deconv",
    "x": [4, 9],
    "w": [4, 2, 3],
    "padding": "same",
    "activation": "relu",
}
TEXTS = {
    "config": (ROOT / "tests/released/config-1.toml").read_text(),
    "workload": json.dumps([LAYER, "conv bfloat16 x=1x2x5/cl w=2x2x2 bias"], indent=1, ensure_ascii=False),
    "export": (ROOT / "tests/released/export-1.json").read_text(),
}
READERS = {
    "config": ce.Config.load,
    "workload": lambda path: problems_of(read_workload(path), "cpu", PASSES),
    "export": read_export,
    "model": lambda path: problems_of(read_onnx(path), "cpu"),
}
WAYS_OF_SAVING = {
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian UTF-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text).replace("\n", " \n\t\n").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(kind, content):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return READERS[kind](tmp_path / "file")

    return read


@pytest.mark.parametrize("way", WAYS_OF_SAVING)
@pytest.mark.parametrize("kind", TEXTS)
def test_any_way_of_saving_gives_the_clean_files_result(kind, way, read):
    assert read(kind, WAYS_OF_SAVING[way](TEXTS[kind])) == read(kind, TEXTS[kind])


def test_a_name_that_the_locale_cannot_print_is_escaped(tmp_path):
    (tmp_path / "own.json").write_bytes(TEXTS["workload"].encode())
    code = "import sys; from convengine.cli import main; sys.exit(main(sys.argv[1:]))"
    assert r"\xe9tage" in run_python(code, "tune", tmp_path / "own.json", env={"PYTHONIOENCODING": "ascii"})


def test_a_workloads_values_may_be_in_any_case(read):
    layer, line = json.loads(TEXTS["workload"])
    layer |= {name: layer[name].upper() for name in ("op", "padding", "activation")} | {"dtype": "Float32"}
    assert read("workload", json.dumps([layer, line.upper()])) == read("workload", TEXTS["workload"])


def test_a_configs_values_may_be_in_any_case(read):
    text = 'backends = ["{}", "{}"]\nexclude = ["{}"]\nselection = "{}"\n[pin]\n"{}" = "{}"'
    values = "simd", "onednn", "*gemm*", "heuristic", "conv x=1x4x6x6 w=4x4x3x3", "onednn:*"
    clean, loud = (
        ce.Engine(read("config", text.format(*map(case, values)))).plan("conv", X, W)
        for case in (str.lower, str.upper)
    )
    assert [(t.name, t.outcome) for t in loud.trials] == [(t.name, t.outcome) for t in clean.trials]
    stored_engine(backends=["simd"]).conv(X, W)
    assert_conv(stored_engine(backends=["SIMD"], selection="cached_only").conv(X, W), X, W)


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [('"512MB"', 512e6), ('"512 mib"', 2**29), ('" 0.5GiB "', 2**29), ("512_000", 512e3), ("5.12e8", 512e6)],
)
def test_sizes(size, nbytes, read):
    assert read("config", f"workspace_limit = {size}").workspace_limit == nbytes


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("config", 'workspace_limit = "512M"', "workspace_limit is '512M': expected .* '512MiB' or '1 GB'"),
        ("config", 'workspace_limit = "1,024 MB"', "workspace_limit is '1,024 MB'"),
        ("config", 'workspace_limit = "1.024"', "workspace_limit is '1.024'"),
        ("config", 'precision = "tf32"\nprecision = "strict"\n', "not valid TOML: .*line 2"),
        ("config", "# étage".encode("cp1252"), "byte 2 is not valid text; save it as UTF-8"),
        ("workload", '[{"stride": 1, "stride": 2}]', "'stride' is both 1 and 2"),
        ("workload", f"[{'9' * 5000}]", "not valid JSON"),
    ],
)
def test_what_is_ambiguous_is_named_with_its_file(kind, content, message, read):
    with pytest.raises(ce.ConfigError, match=f"file: .*{message}"):
        read(kind, content)


TOKENS = [*"01x:=,/@.[{\"'\\²", "", "-1", "1.5", "1e999", "nan", "null", "[]", "\\u0000", "\\ud800", "9" * 30]


@st.composite
def spoilt(draw, clean):
    """With a few short runs of bytes replaced."""
    data = bytearray(draw(clean))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.randoms(use_true_random=True)).randrange(len(data) + 1)
        end = start + draw(st.integers(0, 3))
        data[start:end] = draw(st.sampled_from(TOKENS).map(str.encode) | st.binary(min_size=1, max_size=1))
    return bytes(data)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=5,
)


@st.composite
def with_another_value(draw, tree):
    """One part of a tree of dicts and lists, at any depth, is replaced."""
    if not (isinstance(tree, dict | list) and tree and draw(st.integers(0, 9))):
        return draw(VALUES)
    copy, key = tree.copy(), draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree))))
    copy[key] = draw(with_another_value(tree[key]))
    return copy


def assert_read_or_refused(strategy, read, seed, errors=ce.ConfigError):
    refusals = []

    def check(content):
        try:
            read(content)
        except errors as error:
            refusals.append(str(error).encode())

    check_all(strategy, check, seed, examples=300)
    assert 0 < max(map(len, refusals)) < 5000


@pytest.mark.parametrize("kind", TEXTS)
def test_a_spoilt_file_is_read_or_refused(kind, read, seed):
    files = spoilt(st.just(TEXTS[kind].encode()))
    if kind != "config":
        files |= with_another_value(json.loads(TEXTS[kind])).map(json.dumps)
    assert_read_or_refused(files, lambda content: read(kind, content), seed)


def test_spoilt_fields_are_read_or_refused(seed):
    fields = with_another_value(ce.Config(pin={"conv x=1x1x4 w=1x1x2": "*"}, exclude=["a"]).model_dump())
    assert_read_or_refused(
        fields.filter(lambda f: isinstance(f, dict)), lambda f: ce.Engine(ce.Config(**f)).close(), seed
    )


def test_a_spoilt_line_is_read_or_refused(seed):
    texts = spoilt(lines().map(str.encode)).map(lambda data: data.decode(errors="replace"))
    assert_read_or_refused(texts, parse_problem, seed, (ce.ArgumentError, ce.ArgumentTypeError))


def test_a_model_with_any_attributes_is_read_or_refused(read, tmp_path, seed):
    numbers = st.integers(-2, 5) | st.just(2**62)
    names = "strides", "dilations", "pads", "output_padding", "output_shape", "auto_pad", "group"
    values = st.lists(numbers, min_size=1, max_size=4) | numbers | st.sampled_from(["SAME_UPPER", "x", 1.5])
    models = st.builds(
        lambda op, attributes: onnx_model(tmp_path / "model", op, **attributes).SerializeToString(),
        st.sampled_from(["Conv", "ConvTranspose"]),
        st.dictionaries(st.sampled_from(names), values, max_size=3),
    )
    assert_read_or_refused(models | spoilt(models), lambda content: read("model", content), seed)


def fake_engine():
    return stored_engine([FakeBackend()], backends=["fake"])


def test_a_spoilt_row_costs_at_most_a_tuning(store, seed):
    fake_engine().conv(X, W, activation="elu")
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as database:
        (clean,) = database.execute("SELECT value FROM selections").fetchone()

        def check(value):
            database.execute("UPDATE selections SET value = ?", [value])
            plan = fake_engine().plan("conv", abs(X), abs(W), activation="elu")
            assert_conv(plan(abs(X), abs(W)), abs(X), abs(W))
            assert plan.explain().encode()

        rows = spoilt(st.just(clean.encode())) | with_another_value(json.loads(clean)).map(json.dumps)
        check_all(rows, check, seed, examples=100)


ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"


@pytest.mark.parametrize(
    "statements",
    [
        f"DROP TABLE selections; CREATE VIEW selections(key, value, written) AS SELECT ({ENDLESS}), 1, 1",
        f"DELETE FROM selections; CREATE TRIGGER t BEFORE INSERT ON selections BEGIN SELECT ({ENDLESS}); END",
        f"CREATE VIEW pragma_user_version AS {ENDLESS}",
    ],
    ids=["a view", "a trigger", "a pragma's name"],
)
def test_sql_in_a_selection_file_is_not_run(statements, store):
    fake_engine().conv(X, W)
    with contextlib.closing(sqlite3.connect(store)) as database:
        database.executescript(statements)
    with pytest.warns(ce.ConvEngineWarning, match="its tables are not those of its format"):
        assert_conv(fake_engine().conv(X, W), X, W)


def test_stored_text_reaches_no_backend_no_sql_and_no_terminal(store, tmp_path, capsys):
    attack = "\x1b]0;title\x07[link=x]\u202e'); DROP TABLE selections; --"
    fake_engine().conv(X, W)
    main(["cache", "export"])
    export = json.loads(capsys.readouterr().out)
    (entry,) = export["entries"]
    entry["selection"]["trials"][0] |= {"name": attack, "reason": attack}
    export["entries"].append(
        {"key": entry["key"] | {"model": attack, "problem": attack}, "selection": entry["selection"]}
    )

    def imported():
        (tmp_path / "export.json").write_text(json.dumps(export))
        assert main(["cache", "import", str(tmp_path / "export.json")]) == main(["cache", "list"]) == 0
        own = fake_engine()
        return own.plan("conv", X, W).explain(), own.stats().tunings

    explanation, tunings = imported()
    assert tunings == 0
    for shown in (explanation, capsys.readouterr().out):
        assert "?]0;title?[link=x]?'); DROP" in shown
        assert "\x1b" not in shown
    entry["selection"]["choice"] = {"backend": "os", "candidate": "/lib/libc.so.6"}
    assert imported()[1] == 1


def test_a_models_other_files_are_not_opened(read, tmp_path):
    model = onnx_model(tmp_path / "model", "Conv")
    weights = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(weights, location="absent.bin")
    weights.ClearField("raw_data")
    assert [problem.w.shape for problem in read("model", model.SerializeToString())] == [(4, 4, 4, 3)]
