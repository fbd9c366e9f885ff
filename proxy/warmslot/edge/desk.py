"""Recording the work that needs a slot, but is not a chat or a completion."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from warmslot.engine.fleet import Fleet
from warmslot.engine.generation import Emit
from warmslot.engine.infill import infill
from warmslot.engine.roster import Backend
from warmslot.errors import RequestError
from warmslot.plugin import Record, Reply, Request


class Desk:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def infill(self, request: Request, emit: Emit | None) -> Reply:
        async with self.running(request) as (backend, record):
            reply = await infill(backend, request, emit)
            record.prompt_tokens, record.cached_tokens = reply.prompt_tokens, reply.cached_tokens
            record.generated_tokens, record.finish_reason = reply.generated_tokens, reply.finish_reason
        return reply

    @contextlib.asynccontextmanager
    async def running(self, request: Request) -> AsyncIterator[tuple[Backend, Record]]:
        deployment = self._fleet.find(request.model)
        name = deployment.name
        request.requested_model, request.model = request.model, name
        record = Record(id=request.id, model=name, scope=request.scope, started=time.time(), notes=request.notes)
        try:
            async with self._fleet.using(name) as backend:
                yield backend, record
        except RequestError as error:
            record.status, record.error = error.status, error.code or "invalid_request"
            raise
        except asyncio.CancelledError:
            record.status, record.error = 499, "client_left"
            raise
        except Exception:
            record.status, record.error = 500, "internal_error"
            raise
        finally:
            record.total_seconds = time.time() - record.started
            self._fleet.journal.add(record)
            await deployment.chain.notify("request_ended", record=record)
