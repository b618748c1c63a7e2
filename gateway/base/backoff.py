"""How long to wait before trying again."""

MAX_BACK_OFF = 30


def back_off(failures: int) -> float:
    """Seconds, after so many failures in a row."""
    return min(0.125 * (1 << min(failures, 8)), MAX_BACK_OFF) if failures else 0
