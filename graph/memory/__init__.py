"""Where each tensor lies in memory."""
