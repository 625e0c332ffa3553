"""Where the training loop keeps a model's links while it learns, and how it finds an example's.

``slots`` serves every form. ``table`` is faster, for links that hold a single number. Both
have the same five functions, and give the same bits and the same order of links.
"""
