"""From nodes to a schedule: builder, passes, scheduler and memory plan."""
