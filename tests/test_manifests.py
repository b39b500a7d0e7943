"""The Kubernetes manifests against Kubernetes' schemas, and against the service and the image. No cluster runs them."""

import importlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from pydantic import ByteSize, TypeAdapter

from aiogpu_service.settings import Settings

pytestmark = pytest.mark.host_only

ROOT = Path(__file__).parents[1]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
IMAGE_VARIABLES = dict(re.findall(r"^(?:ENV)? +([A-Z_]+)=(\S+)", DOCKERFILE, re.MULTILINE))
PORT = int(IMAGE_VARIABLES["AIOGPU_PORT"])
PROBES = ("startupProbe", "livenessProbe", "readinessProbe")
FAREWELL = 5  # seconds that the front may need after its drain


class Pod(NamedTuple):
    labels: dict[str, str]
    template: dict[str, Any]

    @property
    def spec(self):
        return self.template["spec"]

    def matches(self, selector):
        return selector.items() <= self.labels.items()


class Manifest:
    def __init__(self, name):
        documents = list(importlib.import_module("yaml").safe_load_all((ROOT / "deploy" / name).read_text()))
        self.kinds = {document["kind"]: document for document in documents}
        assert len(self.kinds) == len(documents)
        if cluster := self.kinds.get("RayCluster"):
            self.groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
            self.pods = [ray_pod(cluster, group) for group in self.groups]
        else:
            template = self.kinds["Deployment"]["spec"]["template"]
            self.pods = [Pod(template["metadata"]["labels"], template)]
        self.containers = [container for pod in self.pods for container in pod.spec["containers"]]
        self.front_pod = self.pods[0]
        self.front = self.front_pod.spec["containers"][-1]

    def settings(self):
        given = {name: each["value"] for name, each in variables(self.front).items() if "value" in each}
        fields = {name: f"AIOGPU_{name.upper()}" for name in Settings.model_fields}
        return Settings.model_validate({name: given[key] for name, key in fields.items() if key in given})

    def built_in_objects(self):
        yield from (document for kind, document in self.kinds.items() if kind != "RayCluster")
        if "RayCluster" in self.kinds:
            yield {"apiVersion": "v1", "kind": "Service", **self.groups[0]["headService"]}
            yield from ({"apiVersion": "v1", "kind": "Pod", **pod.template} for pod in self.pods)


def ray_pod(cluster, group):
    """With the labels that KubeRay adds."""
    node_type = "worker" if "groupName" in group else "head"
    return Pod({"ray.io/cluster": cluster["metadata"]["name"], "ray.io/node-type": node_type}, group["template"])


def variables(container):
    return {each["name"]: each for each in container["env"]}


def secret_of(container, name):
    return variables(container)[name]["valueFrom"]["secretKeyRef"]


def mounts(container):
    return {each["mountPath"]: each["name"] for each in container["volumeMounts"]}


def validate(document, version):
    importlib.import_module("kubernetes_validate").validate(document, version, strict=True)


@pytest.fixture(params=sorted(path.name for path in (ROOT / "deploy").glob("*.yaml")))
def manifest(request):
    return Manifest(request.param)


@pytest.fixture
def kuberay():
    return Manifest("kuberay.yaml")


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_it_fits_the_schemas(manifest, version):
    for document in manifest.built_in_objects():
        validate(document, version)


def test_the_schemas_refuse_a_misspelt_field_deep_in_a_pod(manifest):
    manifest.front["readinessProbe"]["httpGet"]["pathh"] = "/readyz"
    with pytest.raises(importlib.import_module("kubernetes_validate").ValidationError, match="pathh"):
        test_it_fits_the_schemas(manifest, "1.37")


def test_the_probes_pass_with_no_token(manifest, server):
    paths = [manifest.front[probe]["httpGet"]["path"] for probe in PROBES]
    assert paths == ["/healthz", "/healthz", "/readyz"], "a lack of workers must not restart the front"
    for path in paths:
        assert server.get(path, headers={"Authorization": None}).status == 200


def test_the_service_and_the_probes_reach_the_port_of_the_image(manifest):
    service = manifest.kinds["Service"]["spec"]
    assert [pod for pod in manifest.pods if pod.matches(service["selector"])] == [manifest.front_pod]
    ports = {each["name"]: each["containerPort"] for each in manifest.front["ports"]}
    assert [ports[each["targetPort"]] for each in service["ports"]] == [PORT]
    assert {ports[manifest.front[probe]["httpGet"]["port"]] for probe in PROBES} == {PORT}


def test_the_variables_are_settings(manifest):
    names = {name for each in manifest.containers for name in variables(each) if not name.startswith("RAY_")}
    assert names <= {f"AIOGPU_{name.upper()}" for name in Settings.model_fields}


def test_no_service_link_can_pass_for_a_setting(manifest):
    assert all(pod.spec["enableServiceLinks"] is False for pod in manifest.pods)


def test_only_the_front_gets_the_token(manifest):
    secret = secret_of(manifest.front, "AIOGPU_TOKEN")["name"]
    readers = [
        (container["name"], each["name"])
        for container in manifest.containers
        for each in container["env"]
        if each.get("valueFrom", {}).get("secretKeyRef", {}).get("name") == secret
    ]
    assert readers == [(manifest.front["name"], "AIOGPU_TOKEN")]


def test_the_docs_make_every_secret(manifest):
    page = (ROOT / "docs/deployment.md").read_text()
    for container in manifest.containers:
        for name in variables(container):
            if name.endswith("_TOKEN"):
                assert "create secret generic {name} --from-file={key}=".format(**secret_of(container, name)) in page


def test_kubernetes_waits_for_the_start_and_the_drain(manifest):
    settings, probe = manifest.settings(), manifest.front["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] > settings.start_time
    assert manifest.front_pod.spec["terminationGracePeriodSeconds"] >= settings.drain_time + FAREWELL


def test_the_budgets_fit_the_memory_limit(manifest):
    settings = manifest.settings()
    limit = TypeAdapter(ByteSize).validate_python(manifest.front["resources"]["limits"]["memory"] + "B")
    assert settings.max_pending_bytes + settings.max_data_bytes + settings.result_bytes < limit


def test_mounts_have_volumes_and_a_gpu_has_the_cache(manifest):
    for pod in manifest.pods:
        for container in pod.spec["containers"]:
            assert set(mounts(container).values()) <= {volume["name"] for volume in pod.spec["volumes"]}
            if "nvidia.com/gpu" in container["resources"]["limits"]:
                assert IMAGE_VARIABLES["XDG_CACHE_HOME"] in mounts(container)


def test_the_deployment_never_has_two_fronts():
    manifest = Manifest("single-gpu.yaml")
    spec = manifest.kinds["Deployment"]["spec"]
    assert (spec["replicas"], spec["strategy"]["type"]) == (1, "Recreate")
    assert manifest.front_pod.matches(spec["selector"]["matchLabels"])


def test_the_front_is_on_the_head_node(kuberay):
    head, front = kuberay.front_pod.spec["containers"]
    assert kuberay.front_pod.spec["shareProcessNamespace"]
    assert all(mounts(front)[path] == mounts(head)[path] for path in ("/tmp/ray", "/dev/shm"))
    port = kuberay.groups[0]["rayStartParams"].get("port", "6379")
    assert variables(front)["AIOGPU_RAY"]["value"] == f"127.0.0.1:{port}"
    assert len({container["image"] for container in kuberay.containers}) == 1


def test_workers_can_join_a_head_that_is_not_ready(kuberay):
    assert kuberay.groups[0]["headService"]["spec"]["publishNotReadyAddresses"]


def test_ray_is_probed_at_its_raylet_and_outlasts_the_drain(kuberay):
    for group, pod in zip(kuberay.groups, kuberay.pods, strict=True):
        ray = pod.spec["containers"][0]
        port = int(group["rayStartParams"]["node-manager-port"])
        assert {ray[probe]["tcpSocket"]["port"] for probe in PROBES} == {port}
        _, seconds = ray["lifecycle"]["preStop"]["exec"]["command"]
        assert kuberay.settings().drain_time + FAREWELL <= int(seconds) < pod.spec["terminationGracePeriodSeconds"]


def test_ray_start_takes_the_parameters(kuberay):
    start = pytest.importorskip("ray.scripts.scripts").start
    for group in kuberay.groups:
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())
        # This parses them, and starts nothing.
        start.make_context("start", [f"--{name}={value}" for name, value in group["rayStartParams"].items()])


def test_all_of_ray_shares_a_token(kuberay):
    for container in kuberay.containers:
        assert variables(container)["RAY_AUTH_MODE"]["value"] == "token"
        assert secret_of(container, "RAY_AUTH_TOKEN") == secret_of(kuberay.front, "RAY_AUTH_TOKEN")


def test_the_head_reports_nothing_and_has_no_dashboard(kuberay):
    head = variables(kuberay.containers[0])
    assert (head["RAY_USAGE_STATS_ENABLED"]["value"], head["RAY_USAGE_STATS_REPORT_URL"]["value"]) == ("0", "disabled:")
    assert "ray_bootstrap_config.yaml" in DOCKERFILE
    assert kuberay.groups[0]["rayStartParams"]["include-dashboard"] == "false"


def test_outsiders_reach_only_the_front(kuberay):
    policy = kuberay.kinds["NetworkPolicy"]["spec"]
    members = {"matchLabels": {"ray.io/cluster": kuberay.kinds["RayCluster"]["metadata"]["name"]}}
    assert policy["podSelector"] == members
    assert policy["ingress"] == [{"from": [{"podSelector": members}]}, {"ports": [{"port": PORT}]}]
