"""The machines that code is made for: instruction-set tiers, and cores."""
