"""Text models from a hub: which commit is loaded, what is downloaded, and what a failure of the network does."""

import json
import logging
import shutil

import psutil
import pytest
import torch
import transformers

from omni_core import Omni, RunnerSpec, SetupError, get_platform
from omni_core.executors.process import ProcessExecutor
from omni_core.sdk import resolve_settings
from omni_transformers.families import ChatFamily
from omni_transformers.model.stages import load_stage
from support.helpers import wait_until
from support.saboteur import Diary
from support.texts import Stock, edit_json

pytestmark = pytest.mark.xdist_group("text/hub_models")  # its tests share fixtures

MODEL = "some/model"


def reply(omni):
    return omni.chat("Hi", max_tokens=8, temperature=0)[0]


@pytest.fixture(scope="module")
def versions(resave, tmp_path_factory):
    """The folders of two versions of a model, each with the reply that transformers gives."""
    folders = [resave(tmp_path_factory.mktemp("version"), scale=scale) for scale in (1, -1)]
    replies = [Stock(folder).tokens("Hi", 8) for folder in folders]
    assert replies[0] != replies[1]
    return list(zip(folders, replies, strict=True))


@pytest.fixture(scope="module")
def chat_model(resave, tmp_path_factory):
    """A sharded model whose replies depend on each of its files, with spare weights that are never to be downloaded."""
    folder = resave(tmp_path_factory.mktemp("chat_model"), torch.bfloat16, max_shard_size="200KB")
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.2)
    for name in ("pytorch_model.bin", "model.fp16.safetensors", "consolidated.safetensors", "model.onnx"):
        (folder / name).write_text(name)
    return folder


def test_two_engines_have_two_revisions(hub, versions, caplog):
    caplog.set_level(logging.INFO, "omni_core")
    (old, old_reply), (new, new_reply) = versions
    old_commit = hub.publish(MODEL, old)
    new_commit = hub.publish(MODEL, new)
    hub.publish(MODEL, old, branch="v1")
    with Omni(MODEL, platform="cpu") as latest, Omni(MODEL, platform="cpu", revision=old_commit) as pinned:
        assert (reply(latest).token_ids, reply(latest).settings["revision"]) == (new_reply, new_commit)
        assert (reply(pinned).token_ids, reply(pinned).settings["revision"]) == (old_reply, old_commit)
    with Omni(MODEL, platform="cpu", revision="v1") as branch:
        assert reply(branch).token_ids == old_reply
    assert f"loading {MODEL} (commit {new_commit}) on cpu" in caplog.text


@pytest.mark.parametrize("revision", ["main", pytest.param(None, marks=pytest.mark.slow)])
def test_workers_load_the_engines_commit_and_only_they_download_weights(revision, hub, versions, tmp_path, monkeypatch):
    (old, old_reply), (new, _) = versions
    hub.publish(MODEL, old)
    downloads_before_launch = []
    launch = ProcessExecutor.launch

    def move_the_branch_and_launch(executor, replica):
        downloads_before_launch.append(hub.downloaded())
        hub.publish(MODEL, new)
        hub.requests.clear()
        shutil.rmtree(hub.cache)  # as on another machine
        return launch(executor, replica)

    monkeypatch.setattr(ProcessExecutor, "launch", move_the_branch_and_launch)
    diary = Diary(tmp_path)
    with Omni(MODEL, platform="cpu", probes=[diary], revision=revision, distributed_executor_backend="process") as omni:
        assert reply(omni).token_ids == old_reply
        [pid] = diary.pids()
        psutil.Process(pid).kill()
        wait_until(lambda: omni.engine.status().replicas_lost == 1)
        assert reply(omni).token_ids == old_reply
    by_the_engine, by_the_first_worker = downloads_before_launch
    assert "config.json" in by_the_engine
    assert "model.safetensors" not in by_the_engine
    assert "model.safetensors" in by_the_first_worker
    assert "model.safetensors" in hub.downloaded()


def test_each_weight_is_downloaded_in_one_format(hub, chat_model, sentence_model):
    hub.publish(MODEL, chat_model)
    hub.publish("some/encoder", sentence_model)
    Omni(MODEL, platform="cpu", allow_pickle=True).close()
    Omni("some/encoder", platform="cpu", allow_pickle=True).close()
    assert [name for name in hub.downloaded() if name.endswith((".safetensors", ".bin", ".onnx"))] == [
        "2_Dense/model.safetensors",
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
        "model.safetensors",
    ]


@pytest.mark.parametrize(
    ("index", "own"), [(0, ("model.embed", "model.layers.0.")), (2, ("model.layers.2.", "lm_head"))]
)
def test_a_stage_downloads_only_its_shards(index, own, hub, resave, tmp_path):
    hub.publish(MODEL, resave(tmp_path, max_shard_size="70KB"))
    spec = RunnerSpec(
        MODEL,
        resolve_settings({"tuned": False, "dtype": "float32"}),
        get_platform("cpu"),
        stage=(index, 3),
        family=ChatFamily(),
    )
    with torch.no_grad():
        stage = load_stage(spec)

    shard_of = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in shard_of.items() if name.startswith((*own, "model.norm"))}
    assert needed < set(shard_of.values())
    assert {name for name in hub.downloaded() if name.endswith(".safetensors")} == needed
    stock = Stock(tmp_path).model.state_dict()
    for name, weight in stage.model.state_dict().items():
        assert torch.equal(weight, stock[name])


def test_a_model_with_its_own_code(hub, versions, tmp_path):
    source, expected = versions[0]
    folder = shutil.copytree(source, tmp_path / "model")
    (folder / "own_config.py").write_text(
        "from transformers import LlamaConfig\nclass OwnConfig(LlamaConfig):\n    model_type = 'own_llama'\n"
    )
    (folder / "own_model.py").write_text(
        "from transformers import LlamaForCausalLM\nfrom .own_config import OwnConfig\n"
        "class OwnForCausalLM(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own_config.OwnConfig", "AutoModelForCausalLM": "own_model.OwnForCausalLM"}
    edit_json(folder / "config.json", model_type="own_llama", auto_map=classes, architectures=["OwnForCausalLM"])
    hub.publish(MODEL, folder)
    with pytest.raises(SetupError, match="trust_remote_code"):
        Omni(MODEL, platform="sim")
    assert "own_model.py" not in hub.downloaded()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
        with Omni(MODEL, platform="sim", trust_remote_code=True, enforce_eager=True) as omni:
            assert reply(omni).token_ids == expected


def outcome(model):
    """What a model gives for one input, and in which dtype."""
    with Omni(model, platform="sim", dtype="auto", tuned=False) as omni:
        if omni.engine.family.name == "embedding":
            return omni.embed("A Cat")[0].embedding.tolist()
        [result] = omni.chat("Hi", max_tokens=4, seed=1)
        return result.token_ids, result.request.temperature, result.outputs[0].prompt_tokens, result.settings["dtype"]


@pytest.fixture(params=["chat_model", "sentence_model"])
def expected(request, hub):
    """Publishes a model, loads it once from the hub, and gives its outcome, which is that of its folder."""
    folder = request.getfixturevalue(request.param)
    hub.publish(MODEL, folder)
    from_folder = outcome(folder)
    assert outcome(MODEL) == from_folder
    return from_folder


def refusal_or_the_same(expected):
    """The message with which the model is refused, or None if it gives what it should."""
    try:
        result = outcome(MODEL)
    except SetupError as error:
        return str(error)
    assert result == expected
    return None


@pytest.mark.parametrize("failure", [503, pytest.param("drop", marks=pytest.mark.slow)])
def test_the_hub_fails_at_each_request_in_turn(failure, hub, expected):
    hub.failure = failure
    requests = {(request.kind, request.file) for request in hub.requests}
    refusals = {}
    for failing in sorted(requests):
        hub.empty_cache()
        hub.fail_when = lambda request, failing=failing: (request.kind, request.file) == failing
        refusals[failing] = refusal_or_the_same(expected)

    assert len(requests) > 15
    for (_, file), refusal in refusals.items():
        if file != ".gitattributes":  # it is fetched only with the list of files
            assert file in refusal
            assert "could not be reached" in refusal or "failed; try again" in refusal


@pytest.mark.parametrize("has_file_list", [True, False])
def test_offline_each_file_is_missing_from_the_cache_in_turn(has_file_list, hub, expected, caplog):
    [repo] = hub.cache.glob("models--*")
    [snapshot] = repo.glob("snapshots/*")
    if not has_file_list:  # as transformers leaves its cache, with a mark for each file that it did not find
        hub.empty_cache()
        shutil.copytree(repo, hub.cache / repo.name, symlinks=True, ignore=shutil.ignore_patterns("trees"))
        repo = hub.cache / repo.name
        snapshot = repo / "snapshots" / snapshot.name
        marks = repo / ".no_exist" / snapshot.name
        marks.mkdir(parents=True, exist_ok=True)
        for name in ("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "modules.json"):
            if not (snapshot / name).exists():
                (marks / name).touch()

    with hub.offline():
        assert outcome(MODEL) == expected
        for file in [path for path in snapshot.rglob("[!.]*") if path.is_file()]:
            hidden = file.rename(file.with_name(".hidden"))
            caplog.clear()
            refusal = refusal_or_the_same(expected)
            assert refusal is None or "the hub is offline" in refusal + caplog.text, file
            hidden.rename(file)
