"""WHILE and IF, as scans."""

from .flow import CONTROLS

__all__ = ["CONTROLS"]
