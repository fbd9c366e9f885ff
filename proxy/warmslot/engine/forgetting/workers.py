"""Having the workers of remote models forget."""

import asyncio
import contextlib
from collections.abc import Iterable, Sequence

from warmslot.engine.forgetting.report import Report
from warmslot.errors import RequestError
from warmslot.models.deployment import Deployment
from warmslot.models.remote import RemoteDeployment
from warmslot.remote.backend import SCOPE_HEADER
from warmslot.remote.worker import ANSWER_SECONDS, ERASE_ROUTE, Worker
from warmslot.tasks import until

_AGAIN = "It is asked again whenever it is up."


async def ask_workers(deployments: Iterable[Deployment], scopes: Sequence[str], done: set[str], report: Report) -> bool:
    """`done` holds the URLs of those that need not be asked, and gains the others'. Returns whether all are done."""
    routers = [one.backend.router for one in deployments if isinstance(one, RemoteDeployment)]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(ANSWER_SECONDS + 1):
            await until(lambda: all(router.is_checked for router in routers))
    problems = [f"The workers of a model have not been listed yet. {_AGAIN}" for one in routers if not one.is_listed]

    async def ask(worker: Worker) -> None:
        try:
            await _ask(worker, scopes, report)
        except RequestError as error:
            problems.append(f"The worker {worker.url} has not forgotten: {error.message.rstrip('.')}. {_AGAIN}")
        else:
            done.add(worker.url)

    workers = [worker for router in routers for worker in router.workers.values() if worker.url not in done]
    await asyncio.gather(*map(ask, workers))
    report.problems += problems
    return not problems


async def _ask(worker: Worker, scopes: Sequence[str], report: Report) -> None:
    if not worker.up:
        raise RequestError(f"it is {worker.failure or 'not answering'}")
    if not worker.is_warmslot:
        report.notes.append(f"{worker.url} is a bare llama-server, which keeps its cache until it is restarted.")
        return
    for scope in scopes:
        answer = await worker.post(ERASE_ROUTE, {}, {SCOPE_HEADER: scope})
        report.removed.update(answer["removed"])
        report.notes += (f"{worker.url}: {note}" for note in answer["notes"])
    if worker.url not in report.workers:
        report.workers.append(worker.url)
