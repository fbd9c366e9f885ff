"""Testing a plugin with no model and no server. The modules of this package are internal: import from here."""

from warmslot.testing.harness import Harness
from warmslot.testing.results import Outcome, Response

__all__ = ["Harness", "Outcome", "Response"]
