"""What every operator is built from: its base class, its registration and its checks."""
