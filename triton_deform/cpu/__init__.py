"""The PyTorch backend: made for a CPU, and portable to any device that has `embedding_bag`.

Inside it, a call's tensors all start with the axes (B, views, M). An entry of those three is a *plane*: one head's
maps, with the samples that read them. A *chunk* is a box of planes and queries that is small enough to stay in cache.

`plan` is the entry, and `cameras` leaves out what a camera does not see. `passes` goes through the chunks, and `points`
turns a chunk's inputs into positions and weights. A *sampler* then reads the maps at those positions. There are three,
in `tables`, `sparse` and `grids`, and `maps` chooses among them.
"""
