"""A call of a jit function, as one node of a graph that Dynamo or torch.export is capturing."""
