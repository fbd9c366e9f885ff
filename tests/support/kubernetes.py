"""A real kube-apiserver and etcd on loopback. No kubelet runs, so no pod does."""

import contextlib
import json
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request

import yaml

from benchmarks.support import programs
from benchmarks.support.serving import free_port, wait_for


class ApiServer(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._bin = programs.installed("kubernetes-1.34", "kubernetes-server 1.34.*", "etcd", "openssl")
        self._port, self._etcd = free_port(), f"http://127.0.0.1:{free_port()}"
        self._token = secrets.token_hex()
        self.url = f"https://127.0.0.1:{self._port}"

    def __enter__(self):
        folder, peer = self._folder, f"http://127.0.0.1:{free_port()}"
        (folder / "tokens").write_text(f"{self._token},admin,1,system:masters\n")
        request = (
            "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=api -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run([self._bin / "openssl", *request.split()], cwd=folder, check=True, capture_output=True)
        self._trust = ssl.create_default_context(cafile=folder / "cert")
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._run(
                "etcd",
                f"--listen-client-urls={self._etcd} --advertise-client-urls={self._etcd} --listen-peer-urls={peer}"
                f" --initial-advertise-peer-urls={peer} --initial-cluster=default={peer} --data-dir=etcd",
            )
            self.start()
            on_failure.pop_all()
        return self

    def start(self):
        self.process = self._run(
            "kube-apiserver",
            f"--etcd-servers={self._etcd} --bind-address=127.0.0.1 --secure-port={self._port}"
            " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24"
            " --tls-cert-file=cert --tls-private-key-file=key --token-auth-file=tokens --authorization-mode=RBAC"
            " --service-account-key-file=key --service-account-signing-key-file=key --service-account-issuer=test",
        )

        def is_ready():
            assert self.process.poll() is None, (self._folder / "kube-apiserver.log").read_text()[-2000:]
            with contextlib.suppress(OSError):
                return self.call("GET", "/readyz")[0] == self.call("GET", "/api/v1/namespaces/default")[0] == 200

        wait_for(is_ready, "kube-apiserver", 120)

    def call(self, method, path, body=None, content_type="application/json"):
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": content_type}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers, method=method)
        try:
            with urllib.request.urlopen(request, context=self._trust) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def path(self, manifest):
        root = "/api/v1" if manifest["apiVersion"] == "v1" else f"/apis/{manifest['apiVersion']}"
        return f"{root}/namespaces/default/{manifest['kind'].lower()}s/{manifest['metadata']['name']}"

    def apply(self, manifest):
        path = f"{self.path(manifest)}?fieldManager=test&fieldValidation=Strict"
        status, answer = self.call("PATCH", path, manifest, "application/apply-patch+yaml")
        assert status in (200, 201), answer

    def kubeconfig(self, account):
        """For a service account, so that only what its role allows works."""
        _, answer = self.call("POST", f"/api/v1/namespaces/default/serviceaccounts/{account}/token", {"spec": {}})
        cluster = {"server": self.url, "certificate-authority": str(self._folder / "cert")}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": json.loads(answer)["status"]["token"]}}],
        }
        (path := self._folder / "kubeconfig").write_text(yaml.safe_dump(config))
        return path

    def _run(self, name, flags):
        with (self._folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen([self._bin / name, *flags.split()], cwd=self._folder, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process
