"""The install job, on pretend machines, with releases on loopback and a pretend conda channel."""

import errno
import hashlib
import logging
import platform
import shutil
import socket
import subprocess
import tarfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import rattler

from tests.support.fake_releases import GPU, server_script, tarball
from warmslot.errors import SetupError
from warmslot.llamacpp import builds
from warmslot.llamacpp.builds import TESTED_TAG, Backend
from warmslot.provision import find_llama_server, server
from warmslot.provision.installs import CondaPrefix, FailedInstall, Selection
from warmslot.provision.jobs import known_releases, releases, upstream
from warmslot.provision.jobs.host import Host, Nvidia
from warmslot.provision.jobs.install import install
from warmslot.provision.transfer import Link

PLAIN = Host("ubuntu", "x64")
NVIDIA = Host("ubuntu", "x64", (Backend.CUDA, Backend.VULKAN), Nvidia((12, 8), frozenset({(8, 9)})))
SEES_GPU = f"echo '{GPU}'"
SEES_GPU_WITH_CUDART = f'[ -e "${{0%/*}}/libcudart.so" ] && {SEES_GPU}'
CUDA = "cuda-12.8-x64"


@pytest.fixture(autouse=True)
def machine(site, pauses, monkeypatch):
    """`channel` maps conda's build patterns to programs."""
    machine = SimpleNamespace(host=PLAIN, virtual_package="__linux", channel={"cpu*": server_script("conda")})

    async def solve(_channels, specs, virtual_packages):
        return machine.channel[specs[0].split()[-1]]

    async def link(script, prefix, **_):
        (binary := Path(prefix, "bin/llama-server")).parent.mkdir(parents=True)
        binary.write_text(script)
        binary.chmod(0o755)

    def package():
        name = rattler.PackageName(machine.virtual_package)
        return rattler.GenericVirtualPackage(name, rattler.Version("1"), rattler.BuildString("0"))

    monkeypatch.setattr(rattler.VirtualPackage, "detect", lambda: [SimpleNamespace(into_generic=package)])
    monkeypatch.setattr(rattler, "solve", solve)
    monkeypatch.setattr(rattler, "install", link)
    monkeypatch.setattr(Host, "detect", lambda: machine.host)
    return machine


@pytest.fixture
def github(site, monkeypatch):
    """The stand-in plays GitHub itself, and no mirror is set."""
    monkeypatch.delenv("WARMSLOT_RELEASES_URL")
    monkeypatch.setattr(releases, "API", site.url)
    monkeypatch.setattr(releases, "DOWNLOADS", f"{site.url}/download")
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.39"))
    return site


def publish(site, kind="x64", devices="", *, tag=TESTED_TAG, body=None, **fields):
    body = body or tarball({"llama-server": server_script(f"{tag}-{kind}", devices)})
    return site.publish(tag, f"llama-{tag}-bin-ubuntu-{kind}.tar.gz", body, **fields)


def in_use():
    assert Selection.read() or CondaPrefix().is_installed
    return subprocess.check_output([find_llama_server(None)], text=True).strip()


def first_run():
    install(None, None)
    return in_use().removeprefix(f"{TESTED_TAG}-")


def kept(home):
    return sorted(path.name.split("-")[0] for path in (home / "servers/v2").iterdir() if path.match("b[0-9]*"))


@pytest.mark.parametrize(
    ("cuda", "vulkan", "expected", "fetches_cudart"),
    [
        (SEES_GPU, SEES_GPU, CUDA, False),
        (SEES_GPU_WITH_CUDART, SEES_GPU, CUDA, True),
        ("", SEES_GPU, "vulkan-x64", True),
        ("", "", "x64", True),
    ],
)
def test_the_best_build_that_finds_its_gpu_is_installed(site, machine, home, cuda, vulkan, expected, fetches_cudart):
    machine.host = NVIDIA
    publish(site)
    publish(site, "vulkan-x64", vulkan)
    cudart = site.publish(TESTED_TAG, f"cudart-{publish(site, CUDA, cuda)}", tarball({"libcudart.so": ""}, "cudart"))
    assert first_run() == expected
    assert (cudart in site.downloads) == fetches_cudart
    assert kept(home) == [TESTED_TAG]


@pytest.mark.parametrize(("devices", "expected"), [(SEES_GPU, "conda-cuda"), ("", "x64")])
def test_condas_cuda_build_comes_before_upstreams_cpu_build(site, machine, devices, expected):
    machine.host, machine.virtual_package = NVIDIA, "__cuda"
    machine.channel["cuda*"] = server_script("conda-cuda", devices)
    publish(site)
    assert first_run() == expected


def test_a_failed_download_does_not_settle_for_the_cpu(site, machine):
    machine.host = NVIDIA
    publish(site)
    site.cut = publish(site, CUDA, SEES_GPU)
    with pytest.raises(SetupError, match="cut off"):
        install(TESTED_TAG, None)


def test_a_passing_failure_is_no_reason_to_fall_back(site):
    site.cut = publish(site)
    site.times = 1
    site.answers = [(429, {}), (503, {})]
    assert first_run() == "x64"


def test_a_later_start_tries_again_and_fetches_only_what_is_missing(site, machine, home, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(server, "run_job", lambda _, **arguments: install(**arguments))
    machine.host = NVIDIA
    build = publish(site, CUDA, SEES_GPU_WITH_CUDART)
    site.cut = cudart = site.publish(TESTED_TAG, f"cudart-{build}", tarball({"libcudart.so": ""}, "cudart"))
    assert first_run() == "conda"
    site.cut = None
    assert in_use() == "conda"

    monkeypatch.setattr(server, "_STARTED", time.time())
    assert in_use() == f"{TESTED_TAG}-{CUDA}"
    assert f"The last try ended with: The download of {cudart} was cut off" in caplog.text
    assert (site.downloads.count(build), site.starts[-1]) == (1, len(site.files[cudart]) // 2)
    assert not (home / "servers/v2/archives").exists()


def test_a_cause_that_lasts_is_tried_ever_more_rarely(site, monkeypatch):
    monkeypatch.setattr(server, "run_job", lambda _, **arguments: install(**arguments))
    site.refusal = (403, {})
    assert first_run() == "conda"
    for hours, failures in [(0, 2), (0, 2), (2, 3), (2, 3), (25, 4)]:
        monkeypatch.setattr(server, "_STARTED", time.time() + hours * 3600)
        assert (in_use(), FailedInstall.read().failures) == ("conda", failures)


def test_a_fallback_with_no_recorded_cause_is_tried_again_too(site, home, monkeypatch):
    monkeypatch.setattr(server, "run_job", lambda _, **arguments: install(**arguments))
    assert first_run() == "conda"
    (home / "servers/v2/failure.json").unlink()
    publish(site)
    assert in_use() == f"{TESTED_TAG}-x64"


def test_the_fallbacks_download_is_tried_again(monkeypatch):
    failures = [rattler.exceptions.InstallerError("failed to fetch\nCaused by: 503")] * 2
    link = rattler.install

    async def flaky(*arguments, **options):
        if failures:
            raise failures.pop()
        await link(*arguments, **options)

    monkeypatch.setattr(rattler, "install", flaky)
    assert (first_run(), failures) == ("conda", [])


def test_a_named_backend_is_the_only_one_tried(site, machine, caplog):
    machine.host = NVIDIA
    publish(site)
    publish(site, CUDA, SEES_GPU)
    publish(site, "vulkan-x64")
    install(TESTED_TAG, "cpu")
    for backend, reason in {"vulkan": "finds no GPU", "metal": "no metal build for Linux on x64"}.items():
        with pytest.raises(SetupError, match=f"No {backend} build of {TESTED_TAG} works here"):
            install(TESTED_TAG, backend)
        assert reason in caplog.text
    assert in_use() == f"{TESTED_TAG}-x64"


def link(target):
    return {"type": tarfile.SYMTYPE, "linkname": target}


NO_LIBGOMP = "error while loading shared libraries: libgomp.so.1: cannot open shared object file: No such file"
WHOLE = tarball({"llama-server": server_script()})
FAULTS = {
    "should be 0000": {"digest": f"sha256:{'0' * 64}"},
    "gives no SHA-256": {"digest": None},
    "can't be verified": {"digest": "md5:00"},
    "has 10 bytes, but the host": {"size": 10},
    "has 9,999 bytes, but the host": {"size": 9999},
    "and the limit is": {"size": releases.MAX_ASSET_BYTES + 1},
    "answered HTTP 404": {"browser_download_url": "/gone"},
    "not an HTTP address": {"browser_download_url": "file:///llama.tar.gz"},
    "not a gzip file": {"body": b"<html>"},
    "Could not unpack": {"body": WHOLE[:-40]},
    "outside the destination": {"body": tarball({"../../../../escaped": "text"})},
    "link to an absolute path": {"body": tarball({"llama-server": link("/bin/true")})},
    "special file": {"body": tarball({"pipe": {"type": tarfile.FIFOTYPE}})},
    "Can't run llama-server": {"body": tarball({"README": ""})},
    "GLIBC_9 not found": {"body": tarball({"llama-server": "#!/bin/sh\necho GLIBC_9 not found; exit 1"})},
    "apt install libgomp1": {"body": tarball({"llama-server": f"#!/bin/sh\necho '{NO_LIBGOMP}' >&2; exit 127"})},
    "is too old": {"body": tarball({"llama-server": "#!/bin/sh\necho --ctx-size"})},
    "no cpu build for Linux on x64": {"kind": "s390x"},
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_faulty_release_is_explained_and_changes_nothing(site, home, caplog, monkeypatch, reason):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**40))
    publish(site, **FAULTS[reason])
    assert first_run() == "conda"
    assert reason in caplog.text

    publish(site, tag="b1")
    install("b1", None)
    with pytest.raises(SetupError):
        install(TESTED_TAG, None)
    assert (in_use(), kept(home)) == ("b1-x64", ["b1"])
    assert not list(home.rglob("escaped"))


def test_links_between_libraries_survive(site):
    publish(site, body=tarball({"real": server_script("linked"), "llama-server": link("real")}))
    assert first_run() == "linked"


@pytest.mark.parametrize(
    ("refusal", "reason"),
    [
        ((429, {"Retry-After": "3600"}), "rate limit of 127.0.0.1 is used up"),
        ((403, {}), "answered HTTP 403"),
        ((200, {}, b"<html>Sign in"), "does not answer as GitHub's release API does"),
        ((200, {}, b" " * (releases.MAX_LISTING_BYTES + 1)), "sent more than"),
    ],
    ids=["limit", "403", "page", "long"],
)
def test_a_refusal_is_not_retried_and_the_user_is_told_only_once(site, caplog, refusal, reason):
    caplog.set_level(logging.INFO)
    site.refusal = refusal
    assert first_run() == "conda"
    assert reason in caplog.text
    assert len(site.requests) == caplog.text.count(builds.upgrade_command()) == 1
    assert "newer and faster" not in caplog.text


@pytest.mark.parametrize("listens", [True, False])
def test_a_host_that_does_not_answer_is_given_up(monkeypatch, caplog, listens):
    monkeypatch.setattr(releases, "Link", partial(Link, stall_seconds=0.05))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        monkeypatch.setenv("WARMSLOT_RELEASES_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert first_run() == "conda"
    assert "Could not fetch" in caplog.text


@pytest.mark.parametrize(("free", "downloads"), [(10, 0), (10_000, 1)])
def test_too_little_space_is_noticed_before_it_is_used(site, monkeypatch, free, downloads):
    publish(site, body=tarball({"llama-server": "#" * 100_000}))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(SetupError, match="MB are free"):
        install(TESTED_TAG, None)
    assert len(site.downloads) == downloads


def test_a_disk_that_fills_is_named_and_cleared(site, home, monkeypatch):
    def fill(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    publish(site)
    monkeypatch.setattr(tarfile.TarFile, "makefile", fill)
    with pytest.raises(SetupError, match="servers/v2: No space left"):
        install(TESTED_TAG, None)
    assert kept(home) == []


def test_an_archive_that_unpacks_too_large_is_refused(site, monkeypatch):
    publish(site)
    monkeypatch.setattr(upstream, "MAX_UNPACKED_BYTES", 10)
    with pytest.raises(SetupError, match="unpacks to"):
        install(TESTED_TAG, None)


@pytest.mark.parametrize("tag", ["v1.0.0", "latest"])
def test_a_version_leads_to_the_build_that_it_names(site, tag):
    site.listings[tag] = []
    with pytest.raises(SetupError, match=r"has no nightly-tag\.txt"):
        install(tag, None)
    site.publish(tag, "nightly-tag.txt", tag.encode())
    with pytest.raises(SetupError, match="does not name a build"):
        install(tag, None)
    site.publish(tag, "nightly-tag.txt", b"b12359\n")
    publish(site, tag="b12359")
    install(tag, None)
    assert in_use() == "b12359-x64"


def test_the_last_two_builds_are_kept_and_going_back_downloads_nothing(site, home):
    names = [publish(site, tag=tag) for tag in ("b1", "b2", "b3")]
    for tag in ("b1", "b2", "b3", "b3", "b2"):
        install(tag, None)
    assert (in_use(), kept(home), site.downloads) == ("b2-x64", ["b2", "b3"], names)


def test_a_build_that_is_running_is_not_removed(site, home):
    for tag in ("b1", "b2", "b3"):
        publish(site, tag=tag)
    install("b1", None)
    with subprocess.Popen([shutil.copy("/bin/sh", find_llama_server(None).parent)], stdin=subprocess.PIPE):
        install("b2", None)
        install("b3", None)
    assert kept(home) == ["b1", "b2", "b3"]
    install("b3", None)
    assert kept(home) == ["b2", "b3"]


def test_a_damaged_build_is_fetched_again(site):
    publish(site)
    install(TESTED_TAG, None)
    find_llama_server(None).write_text("")
    install(TESTED_TAG, None)
    assert in_use() == f"{TESTED_TAG}-x64"


def test_the_tested_build_is_held_to_its_pinned_digest_and_needs_no_api(github, monkeypatch):
    body = github.files[name := publish(github)]
    monkeypatch.setitem(known_releases.FILES, name, (len(body), known_releases.FILES[name][1]))
    with pytest.raises(SetupError, match=f"should be {known_releases.FILES[name][1]}"):
        install(TESTED_TAG, None)
    monkeypatch.setitem(known_releases.FILES, name, (len(body), hashlib.sha256(body).hexdigest()))
    assert first_run() == "x64"
    assert {path for path, _ in github.requests} == {f"/download/{TESTED_TAG}/{name}", f"/storage/{name}"}


def test_the_pins_are_of_the_tested_build_and_each_cuda_build_has_its_runtime():
    assert all(f"llama-{TESTED_TAG}-bin-" in name for name in known_releases.FILES)
    assert all(
        f"cudart-{name}" in known_releases.FILES
        for name in known_releases.FILES
        if name.startswith("llama") and "cuda" in name
    )


def test_the_token_goes_to_githubs_api_alone(github, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "made-up")
    publish(github, tag="b1")
    install("b1", None)
    monkeypatch.setenv("WARMSLOT_RELEASES_URL", github.url)
    monkeypatch.setattr(releases, "API", f"{github.url}/elsewhere")
    install("b1", None)
    assert [headers["Authorization"] for _, headers in github.requests] == ["Bearer made-up", None, None, None]


@pytest.mark.parametrize(("library", "found"), [(("glibc", "2.36"), "2.36"), (("", ""), "none")])
def test_an_old_c_library_falls_back_without_a_request(github, monkeypatch, caplog, library, found):
    monkeypatch.setattr(platform, "libc_ver", lambda: library)
    assert (first_run(), github.requests) == ("conda", [])
    assert f"need glibc 2.38, and this system has {found}" in caplog.text
    publish(github, tag="b9000")
    install("b9000", None)
    assert in_use() == "b9000-x64"


@pytest.mark.parametrize(("version", "unmet"), [("13.2.1", "macOS 13.3, and this system has 13.2.1"), ("26.0", None)])
def test_macos_must_be_recent(monkeypatch, version, unmet):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "mac_ver", lambda: (version, (), "arm64"))
    assert builds.unmet_requirement() == unmet


@pytest.mark.parametrize(
    ("package", "channel", "expected"),
    [
        ("__linux", {"cuda*": server_script("cuda", SEES_GPU)}, "conda"),
        ("__cuda", {"cuda*": server_script("cuda", SEES_GPU)}, "cuda"),
        ("__cuda", {}, "conda"),
        ("__cuda", {"cuda*": "#!/bin/sh\nexit 127"}, "conda"),
        ("__osx", {"*": server_script("apple")}, "apple"),
    ],
)
def test_the_fallback_is_the_best_of_condas_builds_that_runs(machine, package, channel, expected):
    machine.virtual_package = package
    machine.channel |= channel
    assert first_run() == expected


def test_what_an_interrupted_fallback_left_is_replaced():
    CondaPrefix().binary.parent.mkdir(parents=True)
    CondaPrefix().binary.write_text("half")
    assert first_run() == "conda"


def test_when_all_fails_it_says_what_to_do_and_leaves_nothing(machine):
    machine.channel["cpu*"] = "#!/bin/sh\nexit 1"
    with pytest.raises(SetupError, match=r"build_llamacpp\.sh"):
        install(None, None)
    assert not CondaPrefix().path.exists()


def test_cuda_without_a_driver_is_refused_before_the_download(site):
    publish(site, CUDA, SEES_GPU)
    with pytest.raises(SetupError, match="needs NVIDIA's driver"):
        install(TESTED_TAG, "cuda")
    assert not site.downloads
