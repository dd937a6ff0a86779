"""A workload that prints and raises every secret that it can see, whole and cut."""

import logging
import os
import sys
import warnings

from known import linear


def tell(*given):
    secrets = [*map(str, given), *(v for k, v in os.environ.items() if k.startswith("PLANTED"))]
    for text in secrets:
        print("whole:", text, "cut:", text[:-5], "or", text[5:])
        logging.error("%r", text)
        warnings.warn(text, stacklevel=1)
    return secrets


def build(end: str, **given):
    with open(".token") as file:  # which the driver never sees
        os.environ["PLANTED_LATE_TOKEN"] = file.read()
    secrets = tell(*given.values())
    if end == "raise":  # wherever a message is cut, a secret lies across the cut
        raise PermissionError(" ".join(secrets * 40))
    if end == "exit":
        print(*secrets[:-1], flush=True)
        os._exit(3)
    return linear()


if __name__ == "__main__":
    sys.exit(" ".join(tell(*sys.argv[1:]) * 10))
