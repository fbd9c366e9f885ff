"""Finding a Service's ready pods through its EndpointSlices."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from warmslot.config.schema import KubernetesService
from warmslot.config.values import Address
from warmslot.errors import SetupError

log = logging.getLogger(__name__)

RETRY_SECONDS = 2
WATCH_SECONDS = 60
"""Each watch is renewed from a fresh list, so that a connection that died quietly is not trusted for long."""
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


async def check() -> None:
    """Raises `SetupError` unless the client library and credentials are there."""
    await _configuration()


async def follow(service: KubernetesService, update: Callable[[dict[str, str]], None]) -> None:
    """Call `update` with the workers whenever they change. While the API is away, the last ones stand."""
    failure = None
    while True:
        try:
            await _watch(service, update)
            failure = None
        except Exception as error:  # The library passes on the errors of all that is beneath it.
            cause = f"{error.status} {error.reason}" if hasattr(error, "reason") and hasattr(error, "status") else error
            earlier = failure
            failure = f"{type(error).__name__}: {cause}"
            if failure != earlier:
                log.warning("Can't read the EndpointSlices of `%s`: %s", service.service, failure)
            await asyncio.sleep(RETRY_SECONDS)


def workers_in(slices: Iterable[Any], port_name: str | None) -> dict[str, str]:
    """Each URL, with its machine's name. That outlasts a pod, as the snapshots on the machine's disk do."""
    pods: dict[str, tuple[str, str]] = {}
    # A dual-stack Service lists each pod once for each family. IPv4 sorts first, and is what 0.0.0.0 listens on.
    for piece in sorted(slices, key=lambda piece: piece.address_type):
        ports = [port.port for port in piece.ports or () if port_name in (None, port.name, str(port.port))]
        if not ports:
            continue
        for endpoint in piece.endpoints or ():
            if not endpoint.conditions or endpoint.conditions.ready is not False:
                url = f"http://{Address(endpoint.addresses[0], ports[0])}"
                pod = endpoint.target_ref and (endpoint.target_ref.uid or endpoint.target_ref.name)
                pods.setdefault(pod or url, (url, endpoint.node_name or url))
    return dict(pods.values())


async def _configuration() -> Any:
    try:
        from kubernetes_asyncio import client, config
    except ImportError:
        raise SetupError("`kubernetes` needs an extra. In Warmslot's checkout: pip install '.[kubernetes]'") from None
    configuration = client.Configuration()
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            config.load_incluster_config(configuration)
        else:
            await config.load_kube_config(os.environ.get("KUBECONFIG"), client_configuration=configuration)
    except (config.ConfigException, OSError) as error:
        raise SetupError(f"`kubernetes` needs a pod's service account, or a kubeconfig: {error}") from None
    return configuration


async def _watch(service: KubernetesService, update: Callable[[dict[str, str]], None]) -> None:
    from kubernetes_asyncio import client, watch

    namespace = service.namespace or (_OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else "default")
    query: dict[str, Any] = {"namespace": namespace, "label_selector": f"kubernetes.io/service-name={service.service}"}
    async with client.ApiClient(await _configuration()) as api, watch.Watch() as watcher:
        list_slices = client.DiscoveryV1Api(api).list_namespaced_endpoint_slice
        async with asyncio.timeout(2 * WATCH_SECONDS):
            listing = await list_slices(**query)
            slices = {piece.metadata.name: piece for piece in listing.items}
            update(workers_in(slices.values(), service.port))
            version = listing.metadata.resource_version
            events = watcher.stream(list_slices, **query, resource_version=version, timeout_seconds=WATCH_SECONDS)
            async for event in events:
                name = event["object"].metadata.name
                slices[name] = event["object"]
                if event["type"] == "DELETED":
                    del slices[name]
                update(workers_in(slices.values(), service.port))
