"""Tells a switch of cfg from a ramp, which changes it a little on every step."""


class JumpCounter:
    def __init__(self) -> None:
        self._jumps = 0
        self._value: float | None = None
        self._change = 0.0

    def count(self, value: object) -> int:
        """The jumps so far, with `value` as the next evaluation's."""
        if isinstance(value, int | float):
            change = 0.0 if self._value is None else abs(value - self._value)
            # Under a twentieth is no more than a forecast's own error.
            self._jumps += change > max(3 * self._change, 0.05 * abs(value))
            self._value, self._change = value, change
        return self._jumps
