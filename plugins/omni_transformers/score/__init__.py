"""Classifiers and rerankers: encoders that give a text, or a pair of texts, a number for each label."""
