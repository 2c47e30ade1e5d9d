"""TOPK_V2: the k greatest elements of each row."""
