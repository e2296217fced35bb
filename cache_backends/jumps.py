"""Tells a switch of cfg from a ramp, which changes it about as much on every step."""

LEAST_JUMP = 0.05  # A change of under a twentieth is no more than a forecast's own error.


class JumpCounter:
    def __init__(self) -> None:
        self._jumps = 0
        self._value: float | None = None
        self._change = 0.0

    def count(self, value: object) -> int:
        """Returns the jumps so far, with `value` as the next evaluation's."""
        if isinstance(value, int | float):
            change = 0.0 if self._value is None else value - self._value
            surprise = min(abs(change), abs(change - self._change))
            self._jumps += surprise > LEAST_JUMP * abs(value)
            self._value, self._change = value, change
        return self._jumps
