import contextlib
from pathlib import Path

import pytest
import yaml

from mea.adapters.protocol import Access
from mea.runtime.cluster import sealed
from mea.runtime.cluster.cache import Cache
from mea.runtime.cluster.digests import path_digest
from mea.runtime.cluster.startup import HEALTH
from mea.runtime.secrets import Key
from mea.sandbox.gateway import Handle
from mea.scheduler.demands import Machine, shortage, width
from projects import Folder


def test_a_job_travels_without_its_secrets_and_they_in_small_parts():
    access, handle = Access("chat", "http://model", "secret-two"), Handle("N", "secret-three", "http://a", "H", "")
    job = {"keys": (Key("LONG", "secret-one" * 12_000, None),), "deep": [access, [handle]]}
    (packed, secrets), safe = sealed.pack(job), sealed.Safe()
    assert b"secret-" not in packed
    for secret in secrets:
        for number, part in enumerate(secret.parts()):
            assert len(part) < 50_000
            safe.add(secret.name, number, part)
    assert safe.unpack(packed) == job


def test_the_longest_unused_project_leaves_the_cache_unless_it_is_in_use(monkeypatch):
    monkeypatch.setenv("MEA_NODE_CACHE", "7M")
    with contextlib.ExitStack() as in_use:
        caches = [Cache(f"/projects/{name}") for name in ("held", "old", "recent", "new")]
        for cache in caches:
            store = cache.open()
            store.put(bytes(2 << 20))
            if cache is caches[0]:
                in_use.callback(store.close)
            else:
                store.close()
                cache.close()
        assert [cache.folder.exists() for cache in caches] == [True, False, True, True]


def test_a_paths_digest_sees_packages_and_not_caches(tmp_path):
    here, there = (Folder(tmp_path / name).write({"lib/python3/site-packages/a-1.dist-info/x": ""}) for name in "ab")
    there.write({".cache/x": "", "lib/python3/site-packages/__pycache__/x": ""})
    assert path_digest(str(here.path)) == path_digest(str(there.path)) != path_digest(str(tmp_path / "missing"))
    there.write({"lib/python3/site-packages/b.py": ""})
    assert path_digest(str(here.path)) != path_digest(str(there.path))


SMALL, LARGE = Machine("small", "", True, {"CPU": 2}), Machine("large", "", True, {"CPU": 8})


@pytest.mark.parametrize(
    ("machines", "avoided", "on_offer", "may_end"),
    [
        ([SMALL], [], [], False),
        ([SMALL], [], [{"CPU": 4}], False),
        ([SMALL], [], [{"CPU": 8}], True),
        ([SMALL, LARGE], ["large"], [{"CPU": 8}], False),
        ([SMALL, Machine("lost", "", False, {"CPU": 8})], [], [], True),
    ],
)
def test_a_shortage_is_waited_out_only_if_such_a_node_can_come(machines, avoided, on_offer, may_end):
    assert shortage({"CPU": 8}, machines, avoided, on_offer).may_end is may_end
    assert shortage({"CPU": 2}, machines, avoided, on_offer) is None


def test_a_cluster_is_offered_more_than_it_holds():
    assert (width([], 1), width([SMALL, LARGE], 1), width([LARGE], 0.5)) == (2, 13, 20)


def test_kubernetes_notices_a_silent_node_as_soon_as_our_own_head():
    manifest = yaml.safe_load((Path(__file__).parents[3] / "images/kuberay/cluster.yaml").read_text())
    (head,) = manifest["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    assert HEALTH.items() <= {(variable["name"], variable["value"]) for variable in head["env"]}
