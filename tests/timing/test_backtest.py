import gzip
import json

import pytest

from gpusched.backtest import run_files, run_history
from gpusched.errors import InputError
from tests.support.needs import reference

HOUR = 3600
SPOT_HEADER = "trace,zone,gpu,gpu_count,tick_s,start_s,end_s,instances\n"
ALWAYS = SPOT_HEADER + "a,z,V100,1,600,0,36000,1\n"
PRICE_HEADER = "time,provider,gpu,gpu_count,kind,usd_per_hour,available\n"
PRICES = PRICE_HEADER + (
    "2026-01-01T00:00:00Z,vast,H100,2,on_demand,4,1\n"
    "2026-01-01T00:00:00Z,vast,H100,1,on_demand,3,\n"
    "2026-01-01T00:00:00Z,vast,H100,1,on_demand,1,0\n"
    "2026-01-01T00:00:00Z,vast,H100,1,spot,1,1\n"
    "2026-01-07T00:00:00Z,vast,B200,,on_demand,5,1\n"
)
SMALL = {"work_h": 1, "deadline_h": 2}


@pytest.fixture
def write(tmp_path):
    def write(content, name="trace.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def costs(report):
    assert not any(row["missed_deadlines"] for row in report["policies"].values())
    return {name: row["mean_cost_usd"] for name, row in report["policies"].items()}


def test_recorded_spot_availability():
    found = costs(run_files([reference("traces/availability/aws-2022-10.csv")]))
    assert found.pop("gpusched") < 100.2
    published = {
        "on_demand": 147.49,
        "greedy": 110.03,
        "uniform_progress": 104.23,
        "optimum": 94.38,
    }
    assert found == pytest.approx(published, abs=0.01)


def test_the_schedulers_margin_stops_the_wait_for_spot_sooner(write):
    """Spot returns when a job with exact figures can still use it, but not one with a margin."""
    ticks = [(0, 1, 1), (1, 6, 0), (6, 312, 1)]
    rows = [f"a,z,V100,1,600,{600 * start},{600 * end},{up}\n" for start, end, up in ticks]
    trace = write(SPOT_HEADER + "".join(rows))

    found = costs(run_files([trace], ["gpusched", "with_margin"], work_h=49.5, deadline_h=52))

    assert found["gpusched"] < 60 < found["with_margin"]


def test_recorded_zones_together():
    path = reference("traces/availability/aws-2023-02.csv")
    found = costs(
        run_files([path], ["optimum", "gpusched"], together=True, work_h=12, deadline_h=15)
    )
    assert found["optimum"] < found["gpusched"] < 1.1 * found["optimum"]


def test_recorded_prices():
    report = run_files([reference("traces/prices/vast-hourly.csv.gz")])
    saving = {name: row["saving"] for name, row in report["policies"].items()}
    assert saving.pop("gpusched") >= 0.06
    assert saving == pytest.approx({"now": 0, "limit": 0.042, "optimum": 0.126}, abs=0.001)
    assert costs(report)["now"] == pytest.approx(17.04, abs=0.01)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", ALWAYS),
        ("windows.csv", "\ufeff" + ALWAYS.replace("\n", "\r\n") + "\r\n"),
        ("packed.csv.gz", gzip.compress(ALWAYS.encode(), mtime=0)),
    ],
    ids=["plain", "windows", "gzip"],
)
def test_file_encodings(write, name, content):
    report = json.loads(json.dumps(run_files([write(content, name)], **SMALL)))
    found = costs(report)
    assert found.pop("on_demand") == pytest.approx(1.2 * 3.06)
    assert found == pytest.approx(dict.fromkeys(found, 1.2 * 0.9731))


def test_together_joins_traces_of_one_machine_type(write):
    path = write(ALWAYS + "b,y,V100,1,600,0,36000,0\nc,y,K80,1,600,0,36000,0\n")
    report = run_files([path], ["gpusched"], together=True, **SMALL)
    assert [costs(row)["gpusched"] for row in report["traces"]] == pytest.approx(
        [1.2 * 0.9731, 1.2 * 3.06]
    )


def test_prices_use_the_cheapest_on_demand_gpu_and_note_short_series(write):
    report = run_files([write(PRICES)])
    assert costs(report) == pytest.approx(dict.fromkeys(report["policies"], 2 * 8.2))
    assert ["B200" in note for note in report["notes"]] == [True]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "not a trace"),
        (b"\xff\xfe\x00", {}, "UTF-8"),
        (SPOT_HEADER, {}, "no rows"),
        (SPOT_HEADER + "a,z,V100,1,0,0,600,1\n", {}, "line 2: tick_s"),
        (SPOT_HEADER + "a,z,V100\n", {}, "line 2: tick_s"),
        (ALWAYS + "a,z,V100,1,600,42000,48000,1\n", {}, "line 3: start_s must be 36000"),
        (ALWAYS + "a,z,V100,1,300,36000,48000,1\n", {}, "line 3: tick_s must be 600"),
        (SPOT_HEADER + "a,z,V100,1,600,0,700,1\n", {}, "multiple of tick_s"),
        (SPOT_HEADER + "a,z,V100,1,1,0,99999999999,1\n", {}, "limit"),
        (SPOT_HEADER + "a,z,V100,1,13,0,260000,1\n", {}, "optimum needs"),
        (ALWAYS, {}, "shorter than the 60 hours"),
        (ALWAYS, {"policies": ["limit"]}, "no 'limit'; use on_demand"),
        (ALWAYS, {"work_h": float("nan")}, "work:"),
        (ALWAYS, {"work_h": 2, "deadline_h": 2}, "at least 2.2 hours"),
        (PRICES, {"together": True}, "together:"),
        (PRICES + "yesterday,vast,H100,1,spot,1,1\n", {}, "line 7: time"),
        (PRICES + "2026-01-08T00:00:00Z,vast,H100,1,spot,nan,1\n", {}, "line 7: usd_per_hour"),
        (PRICES + "2126-01-08T00:00:00Z,vast,H100,1,spot,1,1\n", {}, "spans over"),
        (PRICE_HEADER, {}, "no row"),
    ],
)
def test_bad_input_gets_one_clear_line(write, content, options, message):
    with pytest.raises(InputError, match=message) as raised:
        run_files([write(content)], **{"policies": ["optimum"], **options})
    assert "\n" not in str(raised.value)


def test_unreadable_and_mixed_files(write, tmp_path):
    cut = write(gzip.compress(ALWAYS.encode())[:-12], "cut.csv.gz")
    for path in tmp_path / "missing.csv", tmp_path, cut, write(ALWAYS, "plain.gz"):
        with pytest.raises(InputError, match=path.name):
            run_files([path])
    with pytest.raises(InputError, match="one kind at a time"):
        run_files([write(ALWAYS), write(PRICES, "prices.csv")])


def test_stored_history_as_prices():
    history = [(n * 3 * HOUR, [2.0, None, 3.0, 3.0][n % 4]) for n in range(60)]
    found = costs(run_history({"vast/H100": history, "never": [(0, None)], "empty": []}))
    assert found["gpusched"] == pytest.approx(2 * 8.2)
    assert found["now"] == pytest.approx(2.5 * 8.2, rel=0.02)


def test_stored_history_as_availability():
    series = {"early": [(0, 1.0), (10 * HOUR, None)], "late": [(5 * HOUR, 1.0)]}
    options = {"availability": True, "end": 20 * HOUR, **SMALL}
    apart, together = (
        costs(run_history(series, together=both, **options)) for both in (False, True)
    )
    assert together["gpusched"] < 1.3 < apart["gpusched"] < apart["on_demand"]


@pytest.mark.parametrize("series", [{}, {"new": [(0, 1.0), (HOUR, 2.0)]}])
def test_too_little_history(series):
    with pytest.raises(InputError, match=r"no prices|120 hours"):
        run_history(series)
