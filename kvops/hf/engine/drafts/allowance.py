"""How often the drafter may look for drafts while none pay, so that looking in vain slows no call by much.

A look is free where the host would wait for the device anyway. Where steps are short it is not, and is paid
from an allowance, which earns a small share of each step's estimated time and of each round's gain.
"""

from kvops.hf.engine.drafts.costs import StepCosts

STEP_SHARE, GAIN_SHARE = 0.004, 0.2
MAX_SECONDS = 0.02  # so that an old gain does not pay for looks for ever
# Of the host's estimated idle time, what may be counted on. A slow CPU takes twice the estimate for a step
# and for a look, and a look that is wrongly thought free is made at every step.
IDLE_SHARE = 0.25


class Allowance:
    """All amounts are in seconds."""

    def __init__(self) -> None:
        self._balance, self._income, self._price = 0.0, 0.0, 0.0

    def earn(self, gain: float = 0.0) -> None:
        """Add a step's share, and that of a round's expected `gain`."""
        limit = max(MAX_SECONDS, self._price)
        self._balance = min(self._balance + self._income + GAIN_SHARE * max(gain, 0), limit)

    def covers_a_look(self) -> bool:
        """At the price that was last set."""
        return self._balance >= self._price

    def set_price(self, costs: StepCosts, *, device_is_busy: bool) -> float:
        """Price a look at this batch. Returns how long the sources may then take to observe it."""
        spare = device_is_busy * IDLE_SHARE * costs.idle - costs.look
        self._income, self._price = STEP_SHARE * costs.plain, max(-spare, 0)
        return max(spare, self._price / 2, self._income)

    def pay(self) -> None:
        self._balance = max(self._balance - self._price, 0)
