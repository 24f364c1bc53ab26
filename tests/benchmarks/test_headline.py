from pathlib import Path
from xml.etree import ElementTree

import pytest

from lhopt_env.benchmarks import headline

RELEASED = Path(__file__).with_name("released") / "results-1.json"


def test_results_of_the_first_release_are_plotted(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["headline", str(RELEASED), str(tmp_path / "plot.svg")])
    headline.main()
    assert {"Policy", "AdamW, tuned"} <= set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("content", "target", "message"),
    [
        (
            (RELEASED.parents[2] / "released/988d40c/results.json").read_bytes(),
            "plot.svg",
            "no speed-up.*stops falling",
        ),
        (RELEASED.read_bytes(), "plot.png", r"must end in \.svg"),
        (RELEASED.read_bytes()[:-9], "plot.svg", "damaged"),
        (b'{"format": 1, "tasks": 3}', "plot.svg", "damaged"),
        (b"[]", "plot.svg", "not a results.json"),
        (b'{"format": 99}', "plot.svg", "format 99.*Upgrade"),
    ],
    ids=range(6),
)
def test_what_cannot_be_plotted_gets_one_line(content, target, message, tmp_path, monkeypatch):
    (tmp_path / "results.json").write_bytes(content)
    monkeypatch.setattr("sys.argv", ["headline", str(tmp_path / "results.json"), str(tmp_path / target)])
    with pytest.raises(SystemExit, match=f"^.*{message}.*$"):
        headline.main()
    assert not (tmp_path / target).exists()
