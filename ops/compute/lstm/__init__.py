"""The cell of an LSTM."""
