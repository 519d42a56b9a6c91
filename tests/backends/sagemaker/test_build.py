"""Real builds and pushes. A registry on loopback that wants a password stands in for ECR's, and the stand-in answers
for ECR's API from what that registry holds."""

import base64
import io
import ipaddress
import json
import shutil
import socket
import subprocess
import threading
import urllib.error
import urllib.request
import uuid
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from launcher.aws import ecr
from launcher.aws.account import Account
from launcher.aws.ecr import sign_in_to_pull
from launcher.backends.sagemaker import images
from launcher.contract.credentials import codeartifact_index
from launcher.contract.layout import BAKED_BUNDLE
from launcher.errors import ServiceError
from launcher.packaging.bundle import pack
from launcher.packaging.docker import docker, docker_aloud
from launcher.workflows.build import build
from launcher.workflows.prepare import load
from tests.support.cloud import PLAIN, submitted
from tests.support.command import launch, write_project
from tests.support.docker import small_image
from tests.support.standin.training import wait_until
from tests.support.standin.wire import Refusal

# The colons would not survive a careless split of ECR's token.
PASSWORD, BCRYPT = "s3:cr:et", "$2b$04$rkOA9T3i8d.oPOnoK1jYQupWnDDvzDgXcP95KLGDUxtiAPF.oMzOW"
TOKEN = base64.b64encode(f"AWS:{PASSWORD}".encode()).decode()
INDEX_PASSWORD = "index-7d41c9e2"
AWS_REGISTRY = "763104351884.dkr.ecr.us-east-1.amazonaws.com"
MANIFESTS = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in ("docker.distribution.manifest.v2", "oci.image.manifest.v1", "oci.image.index.v1")
)


def answers(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    if not shutil.which("docker-registry"):
        pytest.skip("needs the program docker-registry")
    folder = tmp_path_factory.mktemp("registry")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    (folder / "users").write_text(f"AWS:{BCRYPT}\n")
    config = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(folder / "store")}},
        "http": {"addr": f"127.0.0.1:{address[1]}"},
        "auth": {"htpasswd": {"realm": "ecr", "path": str(folder / "users")}},
    }
    (folder / "config.yml").write_text(json.dumps(config))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["docker-registry", "serve", folder / "config.yml"], **quiet) as server:
        try:
            wait_until(lambda: answers(address) or server.poll() is not None)
            yield config["http"]["addr"]
        finally:
            server.kill()
    shutil.rmtree(folder)


@pytest.fixture
def fake_ecr(inert, registry, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path_factory.mktemp("docker-config")))
    created = set()

    def repository(name):
        if name not in created:
            raise Refusal("RepositoryNotFoundException", name)
        return {"registryId": "123456789012", "repositoryUri": f"{registry}/{name}"}

    def create(parameters):
        created.add(parameters["repositoryName"])
        return {"repository": repository(parameters["repositoryName"])}

    def digest(name, reference):
        headers = {"Authorization": f"Basic {TOKEN}", "Accept": MANIFESTS}
        request = urllib.request.Request(f"http://{registry}/v2/{name}/manifests/{reference}", headers=headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                return reply.headers["Docker-Content-Digest"]
        except urllib.error.HTTPError:
            return None

    def get_image(parameters):
        found = digest(parameters["repositoryName"], parameters["imageIds"][0]["imageTag"])
        return {"images": [{"imageId": {"imageDigest": found}}] if found else []}

    inert.reply("ecr:GetAuthorizationToken", {"authorizationData": [{"authorizationToken": TOKEN}]})
    inert.reply("ecr:DescribeRepositories", lambda asked: {"repositories": [repository(*asked["repositoryNames"])]})
    inert.reply("ecr:CreateRepository", create)
    inert.reply("ecr:BatchGetImage", get_image)
    return SimpleNamespace(created=created, digest=digest)


@pytest.fixture
def private_index():
    """A package index with one wheel behind a password, where containers can reach it."""
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("inhouse.py", "ANSWER = 42\n")
        archive.writestr("inhouse-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: inhouse\nVersion: 1\n")
        archive.writestr("inhouse-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("inhouse-1.dist-info/RECORD", "")

    class Index(BaseHTTPRequestHandler):
        def do_GET(self):
            allowed = (
                self.headers["Authorization"] == f"Basic {base64.b64encode(f'me:{INDEX_PASSWORD}'.encode()).decode()}"
            )
            page = b'<!DOCTYPE html><a href="inhouse-1-py3-none-any.whl">inhouse-1-py3-none-any.whl</a>'
            self.send_response(200 if allowed else 401)
            self.send_header("Content-Type", "application/zip" if self.path.endswith(".whl") else "text/html")
            self.end_headers()
            self.wfile.write(b"" if not allowed else wheel.getvalue() if self.path.endswith(".whl") else page)

        def log_message(self, *_):
            pass

    subnet = docker("network", "inspect", "--format", "{{(index .IPAM.Config 0).Subnet}}", "bridge")
    gateway = str(next(ipaddress.ip_network(subnet).hosts()))
    with ThreadingHTTPServer((gateway, 0), Index) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield gateway, server.server_port
        server.shutdown()


@pytest.mark.docker
def test_an_image_is_pushed_once_and_the_job_is_pinned_to_its_digest(inert, fake_ecr, registry, tmp_path):
    # No shell or Python in it: this is about the push, and a small image is quick.
    (tmp_path / "Dockerfile").write_text(f"FROM scratch\nLABEL test={uuid.uuid4().hex}\nCOPY train.py /\n")
    keys = "image: {dockerfile: Dockerfile, repository: team/images}\n"
    spec = write_project(tmp_path, PLAIN + keys)
    first = launch("build", spec, "--push")
    repository, digest = first.stdout.strip().split("@")
    assert repository == f"{registry}/team/images" and fake_ecr.created == {"team/images"}
    assert fake_ecr.digest("team/images", digest) == digest
    assert PASSWORD not in first.stderr and not docker("images", "--quiet", repository)

    request = inert.job(submitted(tmp_path, keys).name).request
    assert request["AlgorithmSpecification"]["TrainingImage"] == f"{repository}@{digest}"
    assert request["AlgorithmSpecification"]["ContainerEntrypoint"][-1] == BAKED_BUNDLE
    assert len(inert.made("ecr:GetAuthorizationToken")) == len(inert.made("ecr:CreateRepository")) == 1

    changed = inert.job(submitted(tmp_path, keys, train="print(2)").name).request
    assert not changed["AlgorithmSpecification"]["TrainingImage"].endswith(digest)


@pytest.mark.docker
def test_a_private_index_is_used_and_its_password_stays_in_no_layer(standin, private_index, tmp_path):
    (host, port), secret = private_index, uuid.uuid4().hex
    url = f"http://me:{INDEX_PASSWORD}@{host}:{port}/simple/"
    standin.client("secretsmanager").create_secret(Name=secret, SecretString=url)
    keys = {
        "entrypoint": "train.py",
        "image": {"base": small_image()},
        "requirements": ["inhouse"],
        "env": {"PIP_TRUSTED_HOST": host},
        "secrets": {"PIP_INDEX_URL": secret, "NOT_FOR_PIP": "absent"},
    }
    done = launch("build", write_project(tmp_path, json.dumps(keys)))
    image = done.stdout.strip()
    try:
        search = f"find / -xdev -type f -newer /usr/bin/python3 -exec grep -l {INDEX_PASSWORD} {{}} +"
        script = f"python3 -c 'import inhouse; print(inhouse.ANSWER)'; ls {BAKED_BUNDLE}; {search}; true"
        assert docker("run", "--rm", image, "sh", "-c", script).split() == ["42", BAKED_BUNDLE]
        settings = docker("image", "inspect", image)
        assert INDEX_PASSWORD not in settings + docker("history", "--no-trunc", image) + done.stderr
        assert json.loads(settings)[0]["Architecture"] == "amd64"
    finally:
        docker("image", "rm", image)


@pytest.mark.docker
def test_a_failing_pip_does_not_show_the_indexs_password(tmp_path):
    url = f"http://me:{INDEX_PASSWORD}@:1/simple/"
    keys = {"image": {"base": small_image()}, "requirements": ["inhouse"], "env": {"PIP_INDEX_URL": url}}
    done = launch("build", write_project(tmp_path, json.dumps({"entrypoint": "train.py", **keys})), expect=3)
    assert "Invalid URL 'http://***@" in done.stderr and INDEX_PASSWORD not in done.stderr


def test_an_image_on_aws_base_that_is_in_ecr_needs_no_docker(standin, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("LAUNCH_BASE_IMAGE", raising=False)
    spec, account = write_project(tmp_path), Account()
    standin.reply("ecr:BatchGetImage", {"images": [{"imageId": {"imageDigest": "sha256:abc"}}]})
    assert build(load(spec), account, push=True) == "123456789012.dkr.ecr.us-east-1.amazonaws.com/launch@sha256:abc"

    changes = [
        "hyperparameters.lr=1",
        "requirements=[timm]",
        "image.pytorch=2.13",
        "resources.instance_type=ml.g5.xlarge",
    ]
    for change in changes:
        build(load(spec, [change]), account, push=True)
    tags = [call.parameters["imageIds"][0]["imageTag"] for call in standin.made("ecr:BatchGetImage")]
    assert tags[0] == tags[1] and len(set(tags)) == 4

    with pytest.raises(ServiceError, match="needs Docker, and there is no `docker` command"):
        build(load(spec), account, push=False)


def test_requirements_are_baked_again_when_a_variable_that_they_name_changes(standin, tmp_path, monkeypatch):
    # An engine that has every image, so that only the tags are worked out.
    (tmp_path / "docker").write_text("""#!/bin/sh\necho '[{"Id": "base", "Config": {}}]'\n""")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(images, "engine_info", dict)
    monkeypatch.setattr(images, "build_image", lambda *_, **__: "base")
    secrets, secret = standin.client("secretsmanager"), uuid.uuid4().hex
    secrets.create_secret(Name=secret, SecretString="first")
    keys = {"entrypoint": "train.py", "env": {"MINE": "1.0"}, "secrets": {"TOKEN": secret}}
    path = write_project(tmp_path / "code", json.dumps(keys))
    (tmp_path / "code/requirements.txt").write_text("mine @ https://${TOKEN}@example.com/mine-${MINE}.zip")

    def tag(*overrides):
        spec = load(path, overrides)
        return images.bake(Account(), spec, pack(spec))

    first = tag()
    secrets.put_secret_value(SecretId=secret, SecretString="rotated")
    assert tag("env.OTHER=1") == first != tag("env.MINE=2.0")


def test_the_password_for_aws_registry_goes_to_docker_on_stdin(standin, tmp_path, monkeypatch):
    (tmp_path / "docker").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/called; /bin/cat >> {tmp_path}/called\n')
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    standin.reply("ecr:GetAuthorizationToken", {"authorizationData": [{"authorizationToken": TOKEN}]})
    sign_in_to_pull(Account("eu-west-1"), "python:3.12")
    sign_in_to_pull(Account("eu-west-1"), f"{AWS_REGISTRY}/pytorch:2.14")
    assert (tmp_path / "called").read_text() == f"login --username AWS --password-stdin {AWS_REGISTRY}\n{PASSWORD}"
    assert [call.region for call in standin.made("ecr:*")] == ["us-east-1"]


def test_losing_the_race_to_create_the_repository_is_no_error(standin):
    name = f"raced-{uuid.uuid4().hex}"
    standin.client("ecr").create_repository(repositoryName=name)
    standin.fail("ecr:DescribeRepositories", "RepositoryNotFoundException", times=1)
    assert ecr.ensure_repository(Account(), name).repository == name


def test_codeartifact_gives_pip_a_url_with_a_token(standin):
    endpoint = "https://team-111122223333.d.codeartifact.eu-west-1.amazonaws.com/pypi/wheels/"
    standin.reply("codeartifact:POST/v1/authorization-token", {"authorizationToken": "a/b"})
    standin.reply("codeartifact:GET/v1/repository/endpoint", {"repositoryEndpoint": endpoint})
    url = codeartifact_index("arn:aws:codeartifact:eu-west-1:111122223333:repository/team/wheels", Account().client)
    assert url == endpoint.replace("://", "://aws:a%2Fb@") + "simple/"
    asked = standin.made("codeartifact:GET*")[0]
    assert asked.region == "eu-west-1"
    assert asked.parameters == {
        "domain": "team",
        "domain-owner": "111122223333",
        "repository": "wheels",
        "format": "pypi",
    }


def test_builds_ask_for_no_attestation(tmp_path, monkeypatch):
    (tmp_path / "docker").write_text('#!/bin/sh\necho "off: $BUILDX_NO_DEFAULT_ATTESTATIONS"\nexit 1\n')
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ServiceError, match="off: 1"):
        docker_aloud("build", "-")
