"""Gives each torch op its definition in terms of `arithmetic`, or says that it computes nothing that could differ."""
