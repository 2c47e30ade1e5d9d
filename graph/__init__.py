"""The compiler, from a model's nodes to a plan. `pipeline.py` lists its passes in order."""
