"""Install llama-server: the release that was asked for, or on a first run the best that can be had."""

import logging

from warmslot.errors import SetupError
from warmslot.llamacpp.builds import BUILD_SCRIPT, TESTED_TAG, Backend, upgrade_command
from warmslot.provision import installs
from warmslot.provision.child import serve_job
from warmslot.provision.files import exclusive
from warmslot.provision.installs import CondaPrefix, FailedInstall, Selection
from warmslot.provision.jobs import conda, releases, upstream
from warmslot.provision.jobs.host import Host

log = logging.getLogger(__spec__.name)


def install(tag: str | None, backend: str | None, is_retry: bool = False) -> None:
    with exclusive(installs.root()):
        if tag:
            with upstream.resumable():
                _install_named(tag, Backend(backend) if backend else None)
        elif not Selection.read() and (is_retry or not CondaPrefix().is_installed):
            _install_first()


def _install_named(tag: str, backend: Backend | None) -> None:
    release = releases.find(tag)
    host = Host.detect()
    if backend is Backend.CUDA and not host.nvidia:
        raise SetupError("The cuda backend needs NVIDIA's driver, and nvidia-smi does not report one.")
    backends = [backend] if backend else [*host.gpu_backends, Backend.CPU]
    if upstream.install(release, host, backends, explicit=True):
        raise SetupError(
            f"No {' or '.join(backends)} build of {release.tag} works here, so nothing was changed. "
            f"{BUILD_SCRIPT} builds one from source."
        )


def _install_first() -> None:
    try:
        with upstream.resumable():
            _install_tested()
        return
    except SetupError as error:
        log.warning("%s could not be installed. %s", TESTED_TAG, error)
        if installs.releases_may_run():
            FailedInstall.record(str(error))
    log.warning("Falling back to an older, slower build. To get %s later: %s", TESTED_TAG, upgrade_command())
    if not (conda.install_cuda() or conda.install_cpu()):
        raise SetupError(
            f"Could not install llama-server from its releases or from {conda.CHANNEL}. Check the network, or bring "
            f"your own: put it on PATH, set llama_server in the configuration, or run {BUILD_SCRIPT}."
        )


def _install_tested() -> None:
    release = releases.find(TESTED_TAG)
    host = Host.detect()
    fault = upstream.install(release, host, host.gpu_backends, explicit=False)
    # An older build on the GPU is faster than a current one on the CPU.
    if fault and conda.install_cuda():
        FailedInstall.record(fault)
    elif fault:
        fault = upstream.install(release, host, [Backend.CPU], explicit=False)
        if fault:
            raise SetupError(fault)


if __name__ == "__main__":
    serve_job(install)
