import gzip
import hashlib
import http.client
import io
import math
from unittest import mock

import pytest
import torch

from lhopt_env.tasks.job import Job
from lhopt_env.tasks.suites import DEVELOPMENT, SUITE_TASKS, TEST, data, networks
from lhopt_env.tasks.suites.sources import Source

# The same process reads these data sets for the wild suite.
pytestmark = pytest.mark.xdist_group("wild")


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("LHOPT_CACHE", str(tmp_path / "cache"))


def source(tmp_path, content=b"pixels", published=b"pixels"):
    (tmp_path / "published.gz").write_bytes(gzip.compress(published))
    url = (tmp_path / "published.gz").as_uri()
    return Source(str(tmp_path / "system/set.gz"), "some-package", url, hashlib.sha256(content).hexdigest())


def test_a_download_is_checked_and_kept(tmp_path):
    wanted = source(tmp_path)
    assert wanted.read() == b"pixels"
    (tmp_path / "published.gz").unlink()
    assert wanted.read() == b"pixels"


def test_a_wrong_download_is_refused_and_not_kept(tmp_path):
    with pytest.raises(ValueError, match="checksum"):
        source(tmp_path, published=b"other").read()
    assert not (tmp_path / "cache").exists()


def test_a_download_that_is_cut_short_says_what_to_do(tmp_path, monkeypatch):
    wire = mock.Mock(makefile=lambda *_: io.BytesIO(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nshort"))
    (response := http.client.HTTPResponse(wire)).begin()
    monkeypatch.setattr("urllib.request.urlopen", lambda *_, **__: response)
    with pytest.raises(OSError, match=r"Could not download.*LHOPT_DATA"):
        source(tmp_path).read()


def test_another_file_of_the_same_name_hides_nothing(tmp_path, monkeypatch):
    wanted = source(tmp_path)
    monkeypatch.setenv("LHOPT_DATA", str(tmp_path / "named"))
    for folder, content in (("a", b"other"), ("b", b"pixels")):
        (tmp_path / "named" / folder).mkdir(parents=True)
        (tmp_path / "named" / folder / "set.gz").write_bytes(gzip.compress(content))
    (tmp_path / "published.gz").unlink()
    assert wanted.read() == b"pixels"
    (tmp_path / "named/b/set.gz").unlink()
    with pytest.raises(ValueError, match=r"a/set\.gz does not have the expected checksum"):
        wanted.read()


def test_the_named_folder_comes_first_and_missing_data_says_what_to_do(tmp_path, monkeypatch):
    wanted = Source(str(tmp_path / "system/words"), "some-package")
    with pytest.raises(FileNotFoundError, match=r"apt install some-package.*LHOPT_DATA"):
        wanted.read()
    for folder in ("system", "named/deep"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "words").write_text(folder)
    assert wanted.read() == b"system"
    monkeypatch.setenv("LHOPT_DATA", str(tmp_path / "named"))
    assert wanted.read() == b"named/deep"
    monkeypatch.setenv("LHOPT_DATA", str(tmp_path / "nowhere"))
    with pytest.raises(NotADirectoryError, match="LHOPT_DATA"):
        wanted.read()


def test_a_third_of_the_standard_suite_is_the_test_split():
    assert (len(DEVELOPMENT), len(TEST)) == (8, 4)
    assert all(builder.__doc__ for builder in SUITE_TASKS.values())


@pytest.mark.parametrize("name", [*DEVELOPMENT, *TEST])
def test_a_few_steps_lower_the_validation_loss(name, suite_task):
    job = Job(suite_task(name), 0)
    optimizer, first = torch.optim.Adam(job.model.parameters(), 2e-3), job.validate()
    with job.randomness:
        for _ in range(18):
            job.loss(job.next_batch()).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert job.task.name == name
    assert job.validate() < first < math.inf


def test_passages_share_no_token():
    rows = data.passages(torch.arange(1000), length=8)
    assert rows.shape == (111, 9)
    assert sorted(rows.flatten().tolist()) == list(range(999))


def test_each_token_passes_through_its_own_expert():
    torch.manual_seed(0)
    layer, x = networks.Experts(6, 5, 3), torch.randn(2, 7, 6)
    chances = layer.router(x).softmax(-1).flatten(0, 1)
    expected = [p.max() * layer.experts[p.argmax()](token) for token, p in zip(x.flatten(0, 1), chances, strict=True)]
    shares = torch.eye(3)[chances.argmax(1)].mean(0)
    mixed, imbalance = layer(x)
    torch.testing.assert_close(mixed.flatten(0, 1), torch.stack(expected))
    torch.testing.assert_close(imbalance, 3 * shares @ chances.mean(0))


def test_the_shared_trunk_cannot_see_later_tokens():
    trunk, tokens = networks.CausalConvolutions(5, 4, depth=3), torch.zeros(2, 12, dtype=torch.long)
    tokens[1, 8] = 1
    same, changed = trunk(tokens)
    assert torch.isclose(same, changed, atol=1e-6).all(1).tolist() == [True] * 8 + [False] * 4


def test_the_multi_task_job_trains_one_head_at_a_time(suite_task):
    job = Job(suite_task("text-multitask"), 0)
    for name in ["glosses", "fortunes", "foldoc"] * 2:
        job.model.zero_grad()
        job.loss(job.next_batch()).backward()
        assert [task for task, head in job.model.heads.items() if head.weight.grad is not None] == [name]


def test_images_are_shifted_by_a_pixel_at_most_and_only_in_training():
    torch.manual_seed(0)
    images, shift = torch.zeros(200, 1, 5, 5), networks.RandomShift()
    images[:, :, 2, 2] = 1
    assert set(shift(images).flatten(1).argmax(1).tolist()) == {6, 7, 8, 11, 12, 13, 16, 17, 18}
    assert shift.eval()(images) is images
