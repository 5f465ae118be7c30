"""Layer normalisation works on the trailing axes of an array. Start reading at forward.py."""
