"""The exception that declines a node, and so leaves it to the runtime."""


class Unsupported(Exception):
    """A node cannot be run exactly. The message is the reason that the user sees."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)
