"""An entry of `api_keys`."""

from typing import Annotated

from pydantic import Field

ApiKey = Annotated[str, Field(min_length=1)]
