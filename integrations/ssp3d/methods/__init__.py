"""What training minimises, one method a file. `method.py` and `step.py` are all that one needs."""
