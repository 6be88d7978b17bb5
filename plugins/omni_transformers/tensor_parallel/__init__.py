"""Shares each layer of a language model among several ranks, by the plan that transformers has for it."""
