"""All that probes the runtime's private memory."""
