"""Adversarial fine-tuning of a detector, from its checkpoint to an audit of before and after."""
