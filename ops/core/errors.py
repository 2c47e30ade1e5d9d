"""How a node is refused."""


class Unsupported(Exception):
    """A node that cannot be run exactly. The message is the reason shown to the user."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)
