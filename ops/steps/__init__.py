"""What operators lower to."""
