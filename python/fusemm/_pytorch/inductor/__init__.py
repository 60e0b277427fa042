"""The back end of torch.compile, which runs the products of Inductor's graphs with their epilogues."""
