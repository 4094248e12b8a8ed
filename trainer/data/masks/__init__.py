"""Masks: which values they hold, which class each value stands for, and which value a predicted class gets."""
