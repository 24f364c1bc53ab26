from pathlib import Path
from xml.etree import ElementTree

from lhopt_env.benchmarks import headline

RELEASED = Path(__file__).with_name("released") / "results-1.json"


def test_results_of_the_first_release_are_plotted(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["headline", str(RELEASED), str(tmp_path / "plot.svg")])
    headline.main()
    assert {"Policy", "AdamW, tuned"} <= set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
