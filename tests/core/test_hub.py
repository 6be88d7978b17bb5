"""Files from the hub are all of one commit, and a failure to get one is never taken for its absence."""

import pickle
from contextlib import nullcontext

import pytest

from omni_core import Omni, SetupError
from omni_core.model_files.hub import pin_revision, resolved_revisions
from omni_core.sdk import UncachedFileError, fetch_model_files, list_model_files, measure_weights, model_file

MODEL = "some/model"
FILES = [".gitattributes", "config.json", "generation_config.json", "part/config.json"]


@pytest.fixture
def publish(hub, tmp_path):
    def publish(text, branch="main"):
        (tmp_path / "part").mkdir(exist_ok=True)
        for name in FILES[1:]:
            (tmp_path / name).write_text(text)
        return hub.publish(MODEL, tmp_path, branch)

    publish("first")
    return publish


@pytest.mark.usefixtures("publish")
class TestFailures:
    @pytest.mark.parametrize("failure", [503, 429, 403, "drop"])
    def test_an_outage_is_not_a_missing_file(self, hub, failure):
        hub.failure = failure
        hub.fail_when = lambda request: request.kind != "info"
        with pytest.raises(SetupError, match=r"could not be reached for generation_config\.json"):
            model_file(MODEL, "generation_config.json")
        with pytest.raises(SetupError, match="could not be reached for the list of the files"):
            list_model_files(MODEL)

    def test_a_plain_404_for_a_listed_file_is_an_error(self, hub):
        hub.failure = 404
        hub.fail_when = lambda request: request.file == "generation_config.json"
        with pytest.raises(SetupError, match=r"could not be reached for generation_config\.json"):
            model_file(MODEL, "generation_config.json")

    def test_a_download_that_is_cut_leaves_no_file(self, hub):
        hub.failure = "cut"
        hub.fail_when = lambda request: request.kind in ("download", "range")
        with pytest.raises(SetupError, match=r"download of config\.json.*failed"):
            model_file(MODEL, "config.json")
        hub.fail_when = lambda request: False
        assert model_file(MODEL, "config.json").read_text() == "first"

    @pytest.mark.parametrize("is_mirror", [False, True])
    def test_offline_a_file_is_absent_only_if_the_cache_says_so(self, hub, is_mirror):
        hub.is_mirror = is_mirror
        assert model_file(MODEL, "modules.json") is None
        with hub.offline():
            assert model_file(MODEL, "modules.json") is None
            with pytest.raises(SetupError, match=r"offline.*generation_config\.json"):
                model_file(MODEL, "generation_config.json")

    def test_offline_a_listed_file_is_known_to_be_missing_from_the_cache(self, hub):
        assert list_model_files(MODEL) == FILES
        with hub.offline():
            assert list_model_files(MODEL) == FILES
            with pytest.raises(SetupError, match=r"cache lacks part/config\.json") as refusal:
                model_file(MODEL, "part/config.json")
        assert not isinstance(refusal.value, UncachedFileError)  # for that, another runner would get the model

    def test_an_unknown_name_or_revision(self, tmp_path):
        with pytest.raises(SetupError, match="not a folder, and the hub did not give it"):
            list_model_files("some/other")
        with pytest.raises(SetupError, match="did not give revision 'v9'"):
            pin_revision(MODEL, "v9")
        with pytest.raises(SetupError, match="RevisionNotFound"):
            model_file(pin_revision(MODEL, "f" * 40), "config.json")
        with pytest.raises(SetupError, match="is a local path"):
            pin_revision(str(tmp_path), "main")


def test_a_name_keeps_its_commit_when_the_branch_moves(publish):
    model_file(MODEL, "config.json")
    publish("second")
    pinned = pickle.loads(pickle.dumps(pin_revision(MODEL, "main")))
    publish("third")
    assert model_file(MODEL, "part/config.json").read_text() == "first"
    assert model_file(pinned, "part/config.json").read_text() == "second"


def test_fetching_gives_a_folder_with_only_those_files(publish, tmp_path):
    names = ["part/config.json", "config.json"]
    folder = fetch_model_files(MODEL, names)
    assert (folder / "part/config.json").read_text() == "first"
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "part"]
    assert fetch_model_files(str(tmp_path), names) == tmp_path
    with pytest.raises(SetupError, match=r"lacks vocab\.txt"):
        fetch_model_files(MODEL, ["vocab.txt"])


@pytest.mark.parametrize("status", [429, 401, 403])
def test_a_cached_model_starts_while_the_hub_refuses(hub, bert, status, caplog):
    commit = hub.publish(MODEL, bert)
    Omni(MODEL, platform="cpu").close()
    resolved_revisions.clear()
    hub.failure = status
    hub.fail_when = lambda request: True
    hub.requests.clear()
    with Omni(MODEL, platform="cpu") as omni:
        assert omni.embed("a cat")[0].settings["revision"] == commit
    assert len(hub.requests) == 1
    assert f"the hub answered {status}" in caplog.text
    assert pin_revision(MODEL, "main").revision.resolved == commit
    with pytest.raises(SetupError, match=str(status)):
        Omni("some/uncached")


@pytest.mark.parametrize(("failure", "num_requests"), [(429, 3), (503, 3), ("drop", 3), ("cut", 3), (403, 1)])
def test_a_header_is_asked_for_again_after_a_passing_failure(hub, bert, failure, num_requests):
    hub.publish(MODEL, bert)
    hub.failure = failure
    hub.fail_when = lambda request: request.number in (1, 2)
    with pytest.raises(SetupError) if num_requests == 1 else nullcontext():
        assert measure_weights(MODEL, ["model.safetensors"]).dtype == "float32"
    assert [request.kind for request in hub.requests] == ["info", *["range"] * num_requests]
