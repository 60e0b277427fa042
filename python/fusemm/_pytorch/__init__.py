"""fusemm inside PyTorch. Only `detection` and `buffers` may be imported before PyTorch is.

The modules here take a program through `dispatch`. `capture` puts a call into PyTorch's graphs, and
`inductor` takes the products out of them.
"""
