"""Expand WHILE and IF into scans, which `ops/registry/scan.py` defines."""

from .flow import CONTROLS

__all__ = ["CONTROLS"]
