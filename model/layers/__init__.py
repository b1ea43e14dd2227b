"""Built-in layers beside attention and the dense MLP. Each is written against model/layer.py alone."""
