"""The plan, and the assembler that writes it."""
