"""The intermediate forms that passes work on, and the tools that check and print them."""
