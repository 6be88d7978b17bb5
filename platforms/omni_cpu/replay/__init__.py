"""The CPU's counterpart of a device graph: ops are recorded once, and replayed without the Python that made them."""
