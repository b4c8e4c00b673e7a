"""Options, timing and Markdown output. The peers' environment imports this module too."""

import argparse
import math
import time

_MAX_REPEATED_SECONDS = 4
# The factor by which each mode scales the data.
_SCALES = {"full": 1.0, "quick": 1.0, "smoke": 0.01}


def create_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("pattern", nargs="?", default="", help="run the cases that match")
    parser.add_argument(
        "--mode",
        choices=_SCALES,
        default="full",
        help="quick: the main cases at full size; smoke: those at 1/100 of the size",
    )
    return parser


def scale_count(count, mode):
    return max(math.ceil(count * _SCALES[mode]), min(count, 1_000))


def measure_best_time(call, min_seconds=1.0):
    """Return the shortest time of repeated calls, and the last result."""
    times = []
    while len(times) < 2 or sum(times) < min_seconds:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
        if times[-1] > _MAX_REPEATED_SECONDS:
            break
    return min(times), result


def format_seconds(seconds):
    if seconds is None:
        return "-"
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def format_speedup(seconds, peer_seconds):
    return f"{format_seconds(seconds)} ({peer_seconds / seconds:.1f}×)"


def print_header(*names):
    print("\n| " + " | ".join(names) + " |\n|" + "---|" * len(names))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
